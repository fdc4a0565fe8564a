//! Reading tokens, and saying where an error is.

use std::borrow::Cow;
use std::fmt::Display;
use std::str::FromStr;

use crate::{Error, Result, error};

/// A position in the text, always at the start of a token. Copy it to come back later.
#[derive(Clone, Copy)]
pub(super) struct Cursor<'a> {
    text: &'a str,
    rest: &'a str,
    /// The number of open brackets. Inside them, a line break is just a blank.
    depth: usize,
}

fn is_word_character(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_' || c == '.'
}

impl<'a> Cursor<'a> {
    pub fn new(text: &'a str) -> Self {
        let text = text.strip_prefix('\u{feff}').unwrap_or(text);
        let mut cursor = Self { text, rest: text, depth: 0 };
        cursor.advance(0);
        cursor
    }

    /// Takes `length` bytes, and the blanks and comments after them.
    fn advance(&mut self, length: usize) -> &'a str {
        let (taken, mut rest) = self.rest.split_at(length);
        loop {
            rest = rest
                .trim_start_matches(|c: char| c.is_whitespace() && (c != '\n' || self.depth > 0));
            if !rest.starts_with('#') {
                self.rest = rest;
                return taken;
            }
            rest = rest.trim_start_matches(|c| c != '\n');
        }
    }

    /// Prefixes an error with this line and column. It takes time, so errors are never caught.
    pub fn locate(self, error: Error) -> Error {
        let before = &self.text[..self.text.len() - self.rest.len()];
        let line = before.matches('\n').count() + 1;
        let column = before.chars().rev().take_while(|&c| c != '\n').count() + 1;
        error.within(format!("line {line}, column {column}"))
    }

    pub fn error(self, message: impl Display) -> Error {
        self.locate(error!(Invalid, "{message}"))
    }

    pub fn expected(self, what: impl Display) -> Error {
        const MOST_SHOWN: usize = 40;
        let found = match (self.peek(), self.peek_word()) {
            (None, _) => "the end of the file".to_owned(),
            (Some('\n'), _) => "the end of the line".to_owned(),
            (Some(c), "") => format!("`{}`", c.escape_debug()),
            (_, word) => format!("`{word:.MOST_SHOWN$}`"),
        };
        self.error(format_args!("expected {what}, found {found}"))
    }

    pub fn peek(self) -> Option<char> {
        self.rest.chars().next()
    }

    /// The word or unsigned number that comes next, which may be empty.
    pub fn peek_word(self) -> &'a str {
        let is_number = self.rest.starts_with(|c: char| c.is_ascii_digit() || c == '.');
        let mut previous = ' ';
        let end = self.rest.find(|c| {
            let is_exponent_sign = is_number && matches!((previous, c), ('e' | 'E', '+' | '-'));
            previous = c;
            !is_word_character(c) && !is_exponent_sign
        });
        &self.rest[..end.unwrap_or(self.rest.len())]
    }

    pub fn word(&mut self) -> &'a str {
        self.advance(self.peek_word().len())
    }

    /// Takes this word, if it comes next.
    pub fn eat_word(&mut self, word: &str) -> bool {
        self.peek_word() == word && !self.word().is_empty()
    }

    /// Takes this punctuation, if it comes next.
    pub fn eat(&mut self, mark: &str) -> bool {
        let is_next = self.rest.starts_with(mark);
        if is_next {
            match mark {
                "(" | "[" => self.depth += 1,
                ")" | "]" => self.depth = self.depth.saturating_sub(1),
                _ => {}
            }
            self.advance(mark.len());
        }
        is_next
    }

    pub fn expect(&mut self, mark: &str) -> Result<()> {
        if self.eat(mark) { Ok(()) } else { Err(self.expected(format_args!("`{mark}`"))) }
    }

    /// Passes blank lines, and says whether anything is left.
    pub fn next_line(&mut self) -> bool {
        while self.eat("\n") {}
        !self.rest.is_empty()
    }

    pub fn end_line(&mut self) -> Result<()> {
        match self.peek() {
            None | Some('\n') => Ok(()),
            _ => Err(self.expected("the end of the line")),
        }
    }

    /// A word that stands for a `T`.
    pub fn keyword<T: FromStr>(&mut self, what: &str) -> Result<T> {
        let start = *self;
        self.word().parse().map_err(|_| start.expected(what))
    }

    pub fn integer<T: TryFrom<i128>>(&mut self) -> Result<T> {
        let start = *self;
        let sign = if self.eat("-") { -1 } else { 1 };
        let integer = sign * self.keyword::<i128>("an integer")?;
        T::try_from(integer).map_err(|_| start.error(format_args!("{integer} is out of range")))
    }

    /// An identifier or a quoted string, as [`Name`](crate::Name) prints them.
    pub fn name(&mut self) -> Result<Cow<'a, str>> {
        match self.peek() {
            Some('"') => self.string().map(Cow::Owned),
            Some('a'..='z' | 'A'..='Z' | '_') => Ok(self.word().into()),
            _ => Err(self.expected("a name")),
        }
    }

    fn string(&mut self) -> Result<String> {
        let (mut string, mut characters) = (String::new(), self.rest[1..].chars());
        loop {
            let here = Self { rest: characters.as_str(), ..*self };
            string.push(match characters.next() {
                None | Some('\n') => return Err(self.error("this string has no closing quote")),
                Some('"') => break,
                Some('\\') => {
                    unescape(&mut characters).ok_or_else(|| here.error("this escape is unknown"))?
                }
                Some(plain) => plain,
            });
        }
        self.advance(self.rest.len() - characters.as_str().len());
        Ok(string)
    }

    /// Items with commas between them, and perhaps after the last, within two brackets.
    pub fn each(
        &mut self,
        [open, close]: [&str; 2],
        mut item: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<()> {
        self.expect(open)?;
        while !self.eat(close) {
            item(self)?;
            if !self.eat(",") && !self.rest.starts_with(close) {
                return Err(self.expected(format_args!("`,` or `{close}`")));
            }
        }
        Ok(())
    }

    /// `[a, b, c]`.
    pub fn list<T>(&mut self, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = Vec::new();
        self.each(["[", "]"], |cursor| item(cursor).map(|item| items.push(item)))?;
        Ok(items)
    }

    /// Whether an item of a bracketed sequence ends here.
    pub fn ends_item(self) -> bool {
        matches!(self.peek(), Some(',' | ')' | ']'))
    }

    /// Passes one item of a bracketed sequence, whatever it holds.
    pub fn skip_item(&mut self) -> Result<()> {
        let start = *self;
        while self.depth > start.depth || !self.ends_item() {
            match self.peek() {
                None => return Err(start.error("a bracket is left open")),
                Some('"') => _ = self.string()?,
                Some(c) => _ = self.eat(c.encode_utf8(&mut [0; 4])),
            }
        }
        Ok(())
    }
}

/// The character that an escape stands for, given what follows its backslash.
fn unescape(characters: &mut std::str::Chars) -> Option<char> {
    Some(match characters.next()? {
        'n' => '\n',
        'r' => '\r',
        't' => '\t',
        '0' => '\0',
        same @ ('\\' | '"' | '\'') => same,
        'u' => {
            let (digits, rest) = characters.as_str().strip_prefix('{')?.split_once('}')?;
            *characters = rest.chars();
            char::from_u32(u32::from_str_radix(digits, 16).ok()?)?
        }
        _ => return None,
    })
}
