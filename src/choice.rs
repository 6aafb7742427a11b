//! Enums whose values are words on the command line and in JSON.
//!
//! They are public, so they do not implement clap's or schemars's traits: that would make those crates'
//! versions a part of our API.

use std::borrow::Cow;

use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Serialize, Serializer};

use crate::error::{Error, Result};

pub(crate) trait Choice: Copy + Send + Sync + 'static {
    const ALL: &[Self];

    fn name(self) -> &'static str;

    fn help(self) -> &'static str;

    fn named(word: &str) -> Result<Self> {
        Self::ALL.iter().copied().find(|it| it.name() == word).ok_or_else(|| {
            let words = Vec::from_iter(Self::ALL.iter().map(|it| it.name())).join(", ");
            Error::invalid(format!("{word:.64?} is not one of: {words}"))
        })
    }

    fn parser() -> impl TypedValueParser<Value = Self> {
        let words = Self::ALL.iter().map(|it| PossibleValue::new(it.name()).help(it.help()));
        PossibleValuesParser::new(words).try_map(|word| Self::named(&word))
    }
}

/// Defines such an enum. Each variant has one line of documentation, and its word after `=>`.
macro_rules! choices {
    ($(#[$attribute:meta])* pub enum $name:ident {
        $(#[doc = $help:literal] $(#[$own:meta])* $variant:ident => $word:literal,)*
    }) => {
        $(#[$attribute])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum $name {
            $(#[doc = $help] $(#[$own])* $variant,)*
        }

        impl $crate::choice::Choice for $name {
            const ALL: &[Self] = &[$(Self::$variant),*];

            fn name(self) -> &'static str {
                match self { $(Self::$variant => $word,)* }
            }

            fn help(self) -> &'static str {
                match self { $(Self::$variant => $help.trim(),)* }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad($crate::choice::Choice::name(*self))
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::error::Error;

            fn from_str(word: &str) -> $crate::error::Result<Self> {
                $crate::choice::Choice::named(word)
            }
        }
    };
}
pub(crate) use choices;

/// For `#[serde(serialize_with)]`.
pub(crate) fn as_word<T: Choice, S: Serializer>(choice: &T, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(choice.name())
}

pub(crate) fn as_optional_word<T: Choice, S: Serializer>(
    choice: &Option<T>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    choice.map(Word).serialize(serializer)
}

/// A choice in a tool's result.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Word<T>(pub T);

impl<T: Choice> Serialize for Word<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        as_word(&self.0, serializer)
    }
}

impl<T: Choice> JsonSchema for Word<T> {
    fn schema_name() -> Cow<'static, str> {
        std::any::type_name::<T>().into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "string", "enum": T::ALL.iter().map(|it| it.name()).collect::<Vec<_>>()})
    }
}
