//! Finds the lines that were written for a script. Each line of a sweep runs in a shell of its own,
//! so a setting would not reach the later lines, and a command would run without its other half.

/// Commands that change only the shell that runs them, by their first words.
#[rustfmt::skip]
const SETTINGS: &[&[&str]] = &[
    &["."], &["alias"], &["cd"], &["declare"], &["exit"], &["export"], &["popd"], &["pushd"],
    &["readonly"], &["set"], &["shopt"], &["source"], &["trap"], &["typeset"], &["ulimit"],
    &["umask"], &["unset"], &["wait"], &["module"], &["deactivate"], &["conda", "activate"],
    &["mamba", "activate"], &["micromamba", "activate"], &["spack", "load"],
];
/// Words that go on with a loop, a condition or a group that an earlier line has opened.
const CONTINUATIONS: &[&str] = &["do", "done", "then", "elif", "else", "fi", "esac", "}", ")"];

/// What is wrong with a line, as the rest of a sentence about it.
pub(super) fn fault(line: &[u8]) -> Option<&'static str> {
    let line = String::from_utf8_lossy(line);
    let code = outline(&line);
    let code = code.trim_end();
    if code.ends_with('\\') {
        return Some("ends in a backslash; put each command on one line");
    }
    let commands = code.split([';', '&', '|']).map(str::split_ascii_whitespace);
    let commands = Vec::from_iter(commands.map(Vec::from_iter));
    let is_continued = code.ends_with('|') || code.ends_with("&&") || code.ends_with(UNCLOSED);
    let continues = (commands[0].first()).is_some_and(|word| CONTINUATIONS.contains(word));
    if is_continued || continues || code.replace("<<<", "").contains("<<") {
        return Some("is part of a longer command; put each command on one line");
    }
    commands.iter().all(|words| only_sets(words)).then_some(
        "can have no effect, since each line runs in a shell of its own; put it in front of each \
         command with `&&`, or run it before the sweep. To run a script, write `bash SCRIPT`",
    )
}

fn only_sets(words: &[&str]) -> bool {
    let is_name = |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    let is_assignment = |word: &&&str| {
        (word.split_once('=')).is_some_and(|(name, _)| is_name(name.trim_end_matches('+')))
    };
    let words = &words[words.iter().take_while(is_assignment).count()..];
    words.is_empty() || SETTINGS.iter().any(|setting| words.starts_with(setting))
}

/// Ends the outline of a line that stops inside quotes or a substitution.
const UNCLOSED: char = '\0';

/// The line without its comment, and with a `?` for each quoted, escaped or substituted part.
fn outline(line: &str) -> String {
    let (mut code, mut chars) = (String::new(), line.chars());
    // The characters that will close the parts that are open, innermost last. After `$'`, a
    // backslash escapes, and `$` stands for that quote.
    let mut open = Vec::new();
    let mut previous = ' ';
    while let Some(c) = chars.next() {
        let inside = open.last().copied();
        let is_quoted = matches!(inside, Some('"' | '`'));
        match (inside, c) {
            (Some('\'' | '$'), '\'') => _ = open.pop(),
            (Some('\''), _) => {}
            (_, '\\') if chars.next().is_none() => return code + "\\",
            (_, '\\') | (Some('$'), _) => {}
            (Some(closer), _) if c == closer => _ = open.pop(),
            (_, '(') if matches!(previous, '$' | '=' | '(') && !is_quoted || previous == '$' => {
                open.push(')')
            }
            (Some(')'), '(') => open.push(')'),
            (_, '{') if previous == '$' => open.push('}'),
            (_, '`') => open.push(c),
            (_, '\'') if !is_quoted => open.push(if previous == '$' { '$' } else { c }),
            (_, '"') if !is_quoted => open.push(c),
            (None, '#') if " \t;&|".contains(previous) => break,
            _ => {}
        }
        let is_escape = c == '\\';
        if inside.is_none() {
            // The `&` of a redirection, as in `2>&1`, separates no commands.
            let is_plain = open.is_empty() && !is_escape && !(c == '&' && previous == '>');
            code.push(if is_plain { c } else { '?' });
        }
        previous = if is_escape { '?' } else { c };
    }
    code.extend(open.first().map(|_| UNCLOSED));
    code
}

#[cfg(test)]
mod tests {
    use super::fault;

    fn assert_all(lines: &[&str], expected: Option<&str>) {
        for line in lines {
            let found = fault(line.as_bytes());
            assert_eq!(found.is_some(), expected.is_some(), "{line}: {found:?}");
            assert!(
                found.unwrap_or("").contains(expected.unwrap_or("")),
                "{line}"
            );
        }
    }

    #[test]
    fn a_line_that_only_changes_its_shell_is_refused() {
        let lines = [
            "export LR=0.1",
            "cd sub",
            "LR=0.1 NAME='a; b' # c; d",
            "cd \"$(dirname \"$0\")\" && export A=$(date | tr a b)",
            "cd sub >/dev/null 2>&1 || exit 1",
            "SEEDS=(1 2 3)",
            "source .venv/bin/activate",
            "conda activate ml",
            "set -euo pipefail",
            "wait",
        ];
        assert_all(&lines, Some("no effect"));
    }

    #[test]
    fn part_of_a_longer_command_is_refused() {
        let lines = [
            "done",
            "fi # x",
            "a &&",
            "a |",
            "python -c 'a",
            "a $(b",
            "python <<END",
        ];
        assert_all(&lines, Some("longer command"));
    }

    #[test]
    fn a_line_that_runs_a_program_is_accepted() {
        let lines = [
            "LR=0.1 train",
            "cd sub && train &> log &",
            "export A=1; train \"it's\" 'a\\' $'b\\'c' \\\\",
            "source env; train a#b ${#A} # it's",
            "for i in 1 2; do train $((1 << i)) <<< a; done",
            "(cd sub; train) | tee \"log (1\"",
            "((A = 1 << 2)); train \\| \\&\\&",
            "conda run train --lr=1",
            "./cd",
        ];
        assert_all(&lines, None);
    }
}
