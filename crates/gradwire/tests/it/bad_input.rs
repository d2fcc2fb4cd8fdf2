//! Each of these gets one line that names the cause, and changes no file.

use std::fs::{self, File};
use std::os::unix::fs::symlink;

use safetensors::Dtype;

use crate::sandbox;
use crate::support::{Model, Tensor};

pub(crate) fn with_header(header: &str) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat()
}

#[test]
fn every_command_refuses_files_that_hold_no_tensors() {
    let (sandbox, sound) = (sandbox(), Model::mixed().to_bytes());
    let tensor = |fields: &str| with_header(&format!(r#"{{"\u001b\n":{{{fields}}}}}"#));
    sandbox.write("out", "old");
    for (file, cause) in [
        (vec![], "it is empty"),
        (sound[..sound.len() - 1].to_vec(), "truncated"),
        (sound[..100].to_vec(), "truncated"),
        (sound[..8].to_vec(), "truncated"),
        ([&sound[..], b"\n"].concat(), "accounts for only"),
        (
            b"\xff\xff\xff\xff\xff\xff\xff\xff{}".to_vec(),
            "claims a header of 18446744073709551615",
        ),
        (
            tensor(r#""dtype":"U8","shape":[999999999999],"data_offsets":[0,999999999999]"#),
            "claims 999999999999 bytes",
        ),
        (
            tensor(r#""dtype":"U8","shape":[0],"data_offsets":[1,1]"#),
            "invalid offset",
        ),
        (
            tensor(r#""dtype":"F128","shape":[0],"data_offsets":[0,0]"#),
            "F128",
        ),
        (with_header("{\"a\":"), "header is corrupt"),
        (
            b"PK\x03\x04\0\0\x08\x08\0\0archive/data.pkl".to_vec(),
            ".pt pickle",
        ),
        (
            b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19.".to_vec(),
            "it is a pickle",
        ),
        (
            b"version https://git-lfs.github.com/spec/v1\n".to_vec(),
            "Git LFS",
        ),
        (
            b"0.5,0.25,0.125\n".to_vec(),
            "neither a safetensors nor an .npy",
        ),
    ] {
        sandbox.write("in", file);
        for command in ["pack in out", "unpack in out", "compare in"] {
            sandbox.refuses(command, cause);
        }
    }
    sandbox.refuses("pack missing out", "\"missing\": No such file");
    sandbox.refuses("pack . out", "not a regular file");
}

#[test]
fn a_header_whose_length_starts_like_a_pickle_is_read() {
    let sandbox = sandbox();
    sandbox.write("in", with_header(&format!("{:1$}", "{}", 0x0280)));
    sandbox.run("pack in out");
}

#[test]
fn a_header_past_the_limit_is_refused_without_reading_it() {
    let sandbox = sandbox();
    sandbox.write("in", [&(1_u64 << 30).to_le_bytes()[..], b"{"].concat());
    File::options()
        .write(true)
        .open(sandbox.path("in"))
        .unwrap()
        .set_len(2 << 30)
        .unwrap();
    sandbox.assert_refused(
        sandbox.limited("-d 30000", "pack in out"),
        "the limit is 33554432",
    );
}

#[test]
fn millions_of_axes_are_refused_in_little_memory() {
    let (sandbox, axes) = (sandbox(), "0,".repeat(2_000_000));
    let header = format!(r#"{{"w":{{"dtype":"U8","data_offsets":[0,0],"shape":[{axes}0]}}}}"#);
    sandbox.write("in", with_header(&header));
    sandbox.assert_refused(
        sandbox.limited("-d 50000", "pack in out"),
        "the limit is 64",
    );
}

#[test]
fn no_changed_byte_of_a_packed_file_goes_unseen() {
    let sandbox = sandbox();
    let tensors = [
        ("w", Tensor::noise(Dtype::F32, &[1, 9])),
        ("n", Tensor::of(Dtype::I16, &[], &[3_i16])),
    ];
    sandbox.save(
        "in",
        &Model {
            metadata: Some([("k".into(), "v".into())].into()),
            ..Model::of(tensors)
        },
    );
    sandbox.run("pack in packed --codec cntk1 --seed 3");
    sandbox.write("out", "old");
    let sound = sandbox.read("packed");
    for at in 0..sound.len() {
        let mut changed = sound.clone();
        changed[at] ^= 1;
        sandbox.write("packed", changed);
        let cause = if at >= sound.len() - 14 {
            "its checksum is"
        } else {
            "\"packed\""
        };
        sandbox.refuses("unpack packed out --device cpu", cause);
    }
}

#[test]
fn packed_files_and_others_are_not_mistaken_for_each_other() {
    let sandbox = sandbox();
    sandbox.save("in", &Model::of([("w", Tensor::noise(Dtype::F32, &[9]))]));
    sandbox.run("pack in packed --codec rot4");
    sandbox.refuses("unpack in out", "not a packed file");
    sandbox.refuses("pack packed out", "packed already");
    sandbox.refuses("compare packed", "packed already");

    let sound = sandbox.load("packed");
    let refuses = |change: &dyn Fn(&mut Model), cause| {
        let mut changed = sound.clone();
        change(&mut changed);
        sandbox.save("packed", &changed);
        sandbox.refuses("unpack packed out", cause);
    };
    let byte = || Tensor::of(Dtype::U8, &[1], &[0_u8]);
    refuses(
        &|model| _ = model.tensors.insert("w".into(), byte()),
        "should be U8 [516]",
    );
    refuses(
        &|model| _ = model.tensors.insert("v".into(), byte()),
        "does not list tensor \"v\"",
    );
    refuses(
        &|model| {
            _ = model
                .metadata
                .as_mut()
                .unwrap()
                .insert("gradwire.version".into(), "2".into())
        },
        "version \"2\" of the packed format",
    );
}

#[test]
fn no_file_is_put_to_two_uses() {
    let sandbox = sandbox();
    sandbox.save("in", &Model::mixed());
    sandbox.run("pack in packed");
    symlink("in", sandbox.path("soft")).unwrap();
    fs::hard_link(sandbox.path("in"), sandbox.path("hard")).unwrap();
    for command in [
        "pack in in",
        "pack in soft",
        "pack soft hard",
        "pack in out --residual ./in",
        "pack in out --residual ./out",
        "unpack packed ./packed",
    ] {
        sandbox.refuses(command, "are the same file");
    }
}

#[test]
fn a_place_that_cannot_hold_a_file_is_refused() {
    let sandbox = sandbox();
    sandbox.save("in", &Model::mixed());
    sandbox.write("out", "old");
    assert!(
        sandbox
            .program("mkfifo")
            .arg("pipe")
            .status()
            .unwrap()
            .success()
    );
    sandbox.refuses("pack pipe out", "not a regular file");
    sandbox.refuses("pack in pipe", "not a regular file");
    sandbox.refuses("pack in .", "not a regular file");
    sandbox.refuses("pack in new/", "names a folder");
    sandbox.refuses("pack in out --residual missing/residual", "No such file");
}
