//! Which part of the world an address belongs to.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    Public,
    /// Someone's own network: the private and shared ranges, and those that are never routed.
    Private,
    /// Link-local, and the other addresses at which clouds hand out a machine's credentials.
    Metadata,
    Loopback,
    /// Names no single host. Linux takes the unspecified addresses for the loopback.
    Unusable,
}

/// A prefix, its length and its class. The first that matches counts.
const V4: &[([u8; 4], u32, Class)] = &[
    ([0, 0, 0, 0], 8, Class::Unusable),
    ([224, 0, 0, 0], 4, Class::Unusable),
    ([255, 255, 255, 255], 32, Class::Unusable),
    ([127, 0, 0, 0], 8, Class::Loopback),
    ([169, 254, 0, 0], 16, Class::Metadata),
    // Alibaba's, Azure's and Oracle's.
    ([100, 100, 100, 200], 32, Class::Metadata),
    ([168, 63, 129, 16], 32, Class::Metadata),
    ([192, 0, 0, 0], 24, Class::Metadata),
    ([10, 0, 0, 0], 8, Class::Private),
    ([172, 16, 0, 0], 12, Class::Private),
    ([192, 168, 0, 0], 16, Class::Private),
    // Carriers' and Tailscale's.
    ([100, 64, 0, 0], 10, Class::Private),
    // Set aside for documentation, benchmarks and the future, and so used by virtual machines.
    ([192, 0, 2, 0], 24, Class::Private),
    ([198, 51, 100, 0], 24, Class::Private),
    ([203, 0, 113, 0], 24, Class::Private),
    ([192, 88, 99, 0], 24, Class::Private),
    ([198, 18, 0, 0], 15, Class::Private),
    ([240, 0, 0, 0], 4, Class::Private),
];

pub(crate) fn classify(address: IpAddr) -> Class {
    match address {
        IpAddr::V4(address) => classify_v4(address),
        IpAddr::V6(address) => classify_v6(address),
    }
}

fn classify_v4(address: Ipv4Addr) -> Class {
    let holds = |prefix: &[u8; 4], length: u32| {
        (address.to_bits() ^ u32::from_be_bytes(*prefix)) >> (32 - length) == 0
    };
    V4.iter().find(|(prefix, length, _)| holds(prefix, *length)).map_or(Class::Public, |(.., class)| *class)
}

fn classify_v6(address: Ipv6Addr) -> Class {
    let embedded =
        |high: u16, low: u16| classify_v4(Ipv4Addr::from_bits(u32::from(high) << 16 | u32::from(low)));
    match address.segments() {
        [0, 0, 0, 0, 0, 0, 0, 1] => Class::Loopback,
        // An IPv4 address in disguise: mapped, translated by NAT64, or tunnelled by 6to4.
        [0, 0, 0, 0, 0, 0xffff, high, low]
        | [0x64, 0xff9b, 0, 0, 0, 0, high, low]
        | [0x2002, high, low, ..] => embedded(high, low),
        [0, ..] | [0xff00..=0xffff, ..] => Class::Unusable,
        // Link-local, then Amazon's and Google's.
        [0xfe80..=0xfebf, ..] | [0xfd00, 0xec2, ..] | [0xfd20, 0xce, ..] => Class::Metadata,
        // Teredo and other protocols' own, and those for documentation.
        [0x2001, 0..0x200 | 0xdb8, ..] | [0x3fff, ..] => Class::Private,
        [0x2000..=0x3fff, ..] => Class::Public,
        _ => Class::Private,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Uniform addresses would hardly ever fall into the small ranges.
    fn near_the_edges() -> impl Strategy<Value = Ipv4Addr> {
        let first = prop::sample::select(vec![
            0, 9, 10, 11, 100, 126, 127, 128, 169, 172, 192, 198, 203, 223, 224, 255,
        ]);
        let second =
            prop::sample::select(vec![0, 15, 16, 18, 31, 32, 51, 64, 127, 128, 167, 168, 253, 254, 255]);
        (first, second, any::<[u8; 2]>()).prop_map(|(a, b, [c, d])| Ipv4Addr::new(a, b, c, d))
    }

    proptest! {
        #[test]
        fn nothing_that_std_knows_to_be_local_is_public(address in near_the_edges()) {
            let class = classify(address.into());
            prop_assert_eq!(class == Class::Loopback, address.is_loopback());
            prop_assert!(!address.is_link_local() || class == Class::Metadata);
            prop_assert!(!(address.is_private() || address.is_documentation()) || class == Class::Private);
            prop_assert!(!(address.is_multicast() || address.is_unspecified()) || class == Class::Unusable);
        }

        #[test]
        fn a_disguise_changes_nothing(address in near_the_edges(), rest: u64) {
            let bits = u128::from(address.to_bits());
            let nat64 = Ipv6Addr::from_bits(0x64_ff9b << 96 | bits);
            let six_to_four = Ipv6Addr::from_bits(0x2002 << 112 | bits << 80 | u128::from(rest));
            for disguised in [address.to_ipv6_mapped(), nat64, six_to_four] {
                prop_assert_eq!(classify(disguised.into()), classify(address.into()));
            }
            prop_assert_ne!(classify(address.to_ipv6_compatible().into()), Class::Public);
        }

        #[test]
        fn local_ipv6_is_never_public(top in 0xfb00u16.., rest: u128) {
            let address = Ipv6Addr::from_bits(u128::from(top) << 112 | rest >> 16);
            prop_assert_ne!(classify(address.into()), Class::Public);
            prop_assert!(!address.is_unicast_link_local() || classify(address.into()) == Class::Metadata);
        }
    }

    #[test]
    fn the_neighbours_of_private_ranges_are_public() {
        for address in [
            "9.255.255.255",
            "11.0.0.0",
            "100.128.0.0",
            "172.15.255.255",
            "172.32.0.0",
            "2001:200::",
            "2a00::1",
        ] {
            assert_eq!(classify(address.parse().unwrap()), Class::Public, "{address}");
        }
    }
}
