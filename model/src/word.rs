//! Enums whose values are fixed words, spelled the same in JSON, in the database and on screen.

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("unknown {noun} {word:?}; use one of {}", .known.join(", "))]
pub struct UnknownWord {
    pub noun: &'static str,
    pub word: String,
    pub known: &'static [&'static str],
}

/// Declares such an enum, with `as_str`, `Display`, `FromStr` and serde's traits.
#[macro_export]
macro_rules! word_enum {
    (
        $(#[$attribute:meta])*
        $name:ident, $noun:literal { $($(#[$note:meta])* $variant:ident = $word:literal,)+ }
    ) => {
        $(#[$attribute])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
        pub enum $name {
            $($(#[$note])* #[serde(rename = $word)] $variant,)+
        }

        impl $name {
            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $word,)+
                }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                formatter.pad(self.as_str())
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::UnknownWord;

            fn from_str(word: &str) -> Result<Self, Self::Err> {
                match word {
                    $($word => Ok(Self::$variant),)+
                    _ => Err($crate::UnknownWord {
                        noun: $noun,
                        word: word.to_owned(),
                        known: &[$($word),+],
                    }),
                }
            }
        }
    };
}
