//! Hosts made of namespaces, each with a host name, on a switch with no route to anything else.
//!
//! The namespaces are not registered anywhere. Each is held by a process that ends when our pipe to it closes, so the
//! kernel removes them and their links however this program ends.

use std::io::{Read, Write};
use std::process::{Child, Command, Stdio};
use std::str::FromStr;

use anyhow::{Context, Result, bail};

use crate::run;

#[derive(Clone, Copy)]
pub(super) enum Rate {
    /// All ranks share one namespace, and nothing is shaped.
    Loopback,
    Mbit(u32),
}

impl FromStr for Rate {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.to_ascii_lowercase();
        let scaled = |unit, scale| {
            text.strip_suffix(unit)?
                .parse::<u32>()
                .ok()?
                .checked_mul(scale)
        };
        match scaled("mbit", 1).or(scaled("gbit", 1000)) {
            Some(mbit @ 1..) => Ok(Self::Mbit(mbit)),
            _ if text == "loopback" => Ok(Self::Loopback),
            _ => bail!("give a rate such as 100mbit or 10gbit, or `loopback`"),
        }
    }
}

struct Namespace(Child);

impl Namespace {
    fn new() -> Result<Self> {
        let mut holder = Command::new("unshare");
        holder
            .args(["--net", "--uts", "cat"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut namespace = Self(holder.spawn().context("cannot start `unshare`")?);
        // The echo proves that the process has left our namespace, which must stay untouched.
        let pipes = namespace.0.stdin.as_mut().zip(namespace.0.stdout.as_mut());
        let (input, output) = pipes.context("`unshare` has no pipes")?;
        let echo = input
            .write_all(b"\n")
            .and_then(|()| output.read_exact(&mut [0]));
        echo.context("cannot make a network namespace: run this as root, or under `unshare -r`")?;
        namespace.configure("ip link set lo up")?;
        Ok(namespace)
    }

    /// The start of a command that runs inside, and dies with its parent.
    fn enter(&self) -> Vec<String> {
        let words = format!(
            "setpriv --pdeathsig KILL nsenter --target {} --net --uts --",
            self.0.id()
        );
        words.split(' ').map(str::to_owned).collect()
    }

    fn configure(&self, line: &str) -> Result<()> {
        let enter = self.enter();
        run(Command::new(&enter[0])
            .args(&enter[1..])
            .args(line.split(' ')))
    }

    fn shape(&self, device: &str, mbit: u32) -> Result<()> {
        // A burst is free, so it is small: one offloaded segment, or 800 microseconds up to 1 MB.
        // With less, a timer that wakes late leaves a fast link short of its rate.
        let burst = (u64::from(mbit) * 100).clamp(72_000, 1_000_000);
        self.configure(&format!(
            "tc qdisc add dev {device} root tbf rate {mbit}mbit burst {burst} latency 400ms"
        ))
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        // Waiting closes the holder's input first.
        let _ = self.0.wait();
    }
}

pub(super) struct Network {
    switch: Namespace,
    /// Empty for loopback.
    hosts: Vec<Namespace>,
}

impl Network {
    pub(super) fn new(count: usize, rate: Rate) -> Result<Self> {
        let (switch, mut hosts) = (Namespace::new()?, Vec::new());
        let Rate::Mbit(mbit) = rate else {
            return Ok(Self { switch, hosts });
        };
        switch.configure("ip link add name switch up type bridge")?;
        for index in 0..count {
            let (host, port) = (Namespace::new()?, format!("port{index}"));
            let peer = format!("peer name wire netns {}", host.0.id());
            switch.configure(&format!("ip link add name {port} type veth {peer}"))?;
            switch.configure(&format!("ip link set dev {port} master switch up"))?;
            host.configure(&format!("ip address add 10.0.0.{}/24 dev wire", index + 1))?;
            host.configure("ip link set dev wire up")?;
            host.configure(&format!("hostname host{index}"))?;
            host.shape("wire", mbit)?;
            // With one peer, what a host receives has been shaped already.
            if count > 2 {
                switch.shape(&port, mbit)?;
            }
            hosts.push(host);
        }
        Ok(Self { switch, hosts })
    }

    pub(super) fn enter(&self, host: usize) -> Vec<String> {
        self.hosts.get(host).unwrap_or(&self.switch).enter()
    }

    /// The name of every host's interface, and the address of the first.
    pub(super) fn interface(&self) -> (&'static str, &'static str) {
        if self.hosts.is_empty() {
            ("lo", "127.0.0.1")
        } else {
            ("wire", "10.0.0.1")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Rate;

    #[test]
    fn only_whole_positive_rates_are_taken() {
        assert!(matches!("10Gbit".parse(), Ok(Rate::Mbit(10_000))));
        assert!(matches!("loopback".parse(), Ok(Rate::Loopback)));
        for bad in ["", "100", "0mbit", "-1mbit", "9999999gbit", "1mbit limit 1"] {
            assert!(bad.parse::<Rate>().is_err(), "{bad}");
        }
    }
}
