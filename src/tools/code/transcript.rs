//! What a cell has produced, kept within bounds, and the reply that is made of it.

use schemars::JsonSchema;
use serde::Serialize;
use tokio::time::Instant;

use crate::choice::Word;
use crate::error::Result;
use crate::sandbox::{Killed, Stream};
use crate::session::Session;
use crate::session::hints::{Attempt, TAIL_BYTES, for_attempt};
use crate::session::interpreter::{Ending, Event, Exception, Rich};
use crate::session::log::Log;
use crate::tools::picture::{MAX_IMAGE_BYTES, picture_type};
use crate::tools::running::kill_words;
use crate::tools::{Image, Reply, append_line, is_zero};

const MAX_IMAGES: usize = 20;
const MAX_BYTES_OF_IMAGES: usize = 12 << 20;
const NAME_CHARACTERS: usize = 200;

#[derive(Default)]
pub(super) struct Transcript {
    unread: Unread,
    started: Option<Instant>,
    outcome: Option<Result<Ending>>,
}

/// All that can be large is in a [`Log`], and so counts against the budget for output.
#[derive(Default)]
struct Unread {
    stdout: Log,
    stderr: Log,
    result: Option<Log>,
    error: Option<Failure>,
    /// Each with its media type.
    images: Vec<(&'static str, Log)>,
    images_left_out: u64,
    state_lost: bool,
    hints: Vec<String>,
}

struct Failure {
    name: String,
    value: Log,
    traceback: Log,
}

impl From<Exception> for Failure {
    fn from(Exception { name, value, traceback }: Exception) -> Self {
        let [value, traceback] = [value, traceback].map(|text| Log::of(text.as_bytes()));
        Self { name: format!("{name:.NAME_CHARACTERS$}"), value, traceback }
    }
}

/// As much of a log as one reply can show.
fn text_of(log: &Log) -> String {
    let [clip] = Log::share([log]);
    clip.text
}

impl Transcript {
    /// One that has ended, and has nothing more to say.
    pub fn finished() -> Self {
        Self { outcome: Some(Ok(Ending::default())), ..Self::default() }
    }

    pub fn has_ended(&self) -> bool {
        self.outcome.is_some()
    }

    pub fn last_line(&self) -> String {
        self.unread.stdout.last_line()
    }

    pub fn record(&mut self, event: Event) {
        match event {
            Event::Started { .. } => self.started = Some(Instant::now()),
            Event::Output(Stream::Stdout, text) => self.unread.stdout.push(text.as_bytes()),
            Event::Output(_, text) => self.unread.stderr.push(text.as_bytes()),
            Event::Rich(rich) => self.unread.show(rich),
            Event::Error(error) => self.unread.error = Some(error.into()),
            Event::Ended(_) => {}
        }
    }

    pub fn end(&mut self, outcome: Result<Ending>, hints: Vec<String>) {
        self.unread.state_lost |= outcome.as_ref().is_ok_and(|it| it.state_lost);
        self.unread.hints.extend(hints);
        self.outcome = Some(outcome);
    }

    /// Takes over what the cell before left unread, so that it is not lost.
    pub fn inherit(&mut self, earlier: Self) {
        self.unread = earlier.unread;
        let Unread { stdout, stderr, result, error, hints, .. } = &mut self.unread;
        result.take().inspect(|result| stdout.push(format!("{}\n", text_of(result)).as_bytes()));
        error.take().inspect(|error| stderr.push(text_of(&error.traceback).as_bytes()));
        hints.push(match earlier.outcome {
            Some(Err(error)) => format!("the cell before this one failed: {error}"),
            _ => "the cell before this one ended meanwhile, and the rest of its output comes first".into(),
        });
    }

    /// What the failure, if there was one, suggests that the cell ran into.
    pub fn hints(&self, session: &Session) -> Vec<String> {
        let Unread { stderr, error, .. } = &self.unread;
        let mut output = stderr.tail(TAIL_BYTES);
        output.extend(error.iter().flat_map(|it| text_of(&it.value).into_bytes()).take(TAIL_BYTES));
        // It quotes the line that failed, which may name a port that the error does not.
        let traceback = String::from_iter(error.iter().map(|it| text_of(&it.traceback)));
        let attempt = Attempt { command: &traceback, cwd: "".as_ref() };
        let mut hints = for_attempt(session.sandbox(), &attempt, &output);
        let pip_failed = String::from_utf8_lossy(&output).contains("No matching distribution found");
        let is_missing = error.as_ref().is_some_and(|it| it.name == "ModuleNotFoundError");
        if is_missing || (pip_failed && !session.policy().network.is_on()) {
            hints.push(super::description::getting_packages(session.policy()).into());
        }
        hints
    }

    pub fn report(&mut self, context: &str, lasts: bool, install_step: Option<String>) -> Result<Reply<Ran>> {
        let ending = self.outcome.clone().transpose()?;
        let mut unread = std::mem::take(&mut self.unread);
        let (error, empty) = (unread.error.as_ref(), Log::default());
        let logs = [unread.result.as_ref(), error.map(|it| &it.value), error.map(|it| &it.traceback)];
        let [result, value, traceback] = logs.map(|log| log.unwrap_or(&empty));
        let clips = Log::share([&unread.stdout, &unread.stderr, result, value, traceback]);
        let omitted_bytes = clips.iter().map(|it| it.omitted).sum();
        let [stdout, stderr, result, value, traceback] = clips.map(|it| it.text);
        if unread.images_left_out > 0 {
            unread.hints.push(format!(
                "{} pictures were left out: a reply holds {MAX_IMAGES}, of up to {MAX_IMAGE_BYTES} bytes each and \
                 {MAX_BYTES_OF_IMAGES} in all; save them to files, or make them smaller",
                unread.images_left_out
            ));
        }
        let kept = |(media_type, log): &(&str, Log)| {
            Some(Image { media_type: (*media_type).into(), bytes: log.whole()? })
        };
        let images: Vec<_> = unread.images.iter().filter_map(kept).collect();
        if let dropped @ 1.. = unread.images.len() - images.len() {
            unread.hints.push(format!(
                "{dropped} pictures were dropped to make room for newer output; show them again"
            ));
        }
        let running_for = || self.started.map(|it| it.elapsed()).unwrap_or_default();
        let ran = Ran {
            stdout,
            stderr,
            result: unread.result.map(|_| result),
            error: error.map(|it| Exception { name: it.name.clone(), value, traceback }),
            running: ending.is_none(),
            execution_time: ending.map_or_else(running_for, |it| it.elapsed).as_secs_f64(),
            killed: ending.and_then(|it| it.killed).map(Word),
            state_lost: unread.state_lost,
            omitted_bytes,
            context: ending.is_none().then(|| context.into()),
            preparing: install_step.filter(|_| ending.is_none()),
        };
        let text = ran.text(lasts && !unread.state_lost, images.len());
        Ok(Reply::new(text, ran).with_images(images).with_warnings(unread.hints))
    }
}

impl Unread {
    fn show(&mut self, Rich { is_main, mut forms }: Rich) {
        let text = forms.remove("text/plain").unwrap_or_default();
        let picture = forms.into_values().find_map(|bytes| Some((picture_type(&bytes)?, bytes)));
        match (is_main, &picture) {
            (true, _) => self.result = Some(Log::of(&text)),
            (false, None) if !text.is_empty() => {
                [&text[..], b"\n"].into_iter().for_each(|it| self.stdout.push(it))
            }
            (false, _) => {}
        }
        let Some((media_type, bytes)) = picture else { return };
        let total = self.images.iter().map(|(_, log)| log.end() as usize).sum::<usize>() + bytes.len();
        if self.images.len() < MAX_IMAGES
            && total <= MAX_BYTES_OF_IMAGES
            && bytes.len() as u64 <= MAX_IMAGE_BYTES
        {
            self.images.push((media_type, Log::of(&bytes)));
        } else {
            self.images_left_out += 1;
        }
    }
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Ran {
    /// Since the last reply about this cell.
    stdout: String,
    stderr: String,
    /// The last expression's text.
    result: Option<String>,
    error: Option<Exception>,
    running: bool,
    /// In seconds.
    execution_time: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    killed: Option<Word<Killed>>,
    /// The context has restarted, and its earlier variables are gone.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    state_lost: bool,
    #[serde(skip_serializing_if = "is_zero")]
    omitted_bytes: u64,
    /// While it runs: the context to wait for.
    #[serde(skip_serializing_if = "Option::is_none")]
    context: Option<String>,
    /// What the install that it waits for is doing.
    #[serde(skip_serializing_if = "Option::is_none")]
    preparing: Option<String>,
}

impl Ran {
    fn text(&self, state_kept: bool, pictures: usize) -> String {
        let stderr = (!self.stderr.is_empty()).then(|| format!("[stderr]\n{}", self.stderr));
        let result = self.result.as_ref().map(|it| match self.stdout.is_empty() && stderr.is_none() {
            true => it.clone(),
            false => format!("[result]\n{it}"),
        });
        let waiting = self.context.as_ref().map(|context| {
            let state = self.preparing.as_ref().map_or("running".into(), |step| format!("preparing: {step}"));
            format!("[still {state}; wait for it with run_code(context={context:?}), without code]")
        });
        let killed = self.killed.map(|Word(killed)| match killed {
            Killed::Timeout if state_kept => {
                "[killed: timeout; the variables are kept; raise timeout_seconds]".into()
            }
            Killed::Timeout => "[killed: timeout; raise timeout_seconds]".into(),
            other => format!("[{}]", kill_words(other)),
        });
        let lost = "[state_lost: the context has restarted, and its earlier variables and imports are gone]";
        let pictures = (pictures > 0).then(|| format!("[pictures: {pictures}]"));
        let traceback = self.error.as_ref().map(|it| it.traceback.clone());
        let parts =
            [stderr, result, traceback, pictures, waiting, killed, self.state_lost.then(|| lost.into())];
        let text = parts.iter().flatten().fold(self.stdout.clone(), |text, part| append_line(text, part));
        if text.is_empty() { "[no output]".into() } else { text }
    }
}
