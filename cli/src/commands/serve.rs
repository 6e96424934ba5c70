use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use isobit::internal::files::text::read_text;
use isobit::models::{Embedder, Model};
use isobit::{Error, Result};
use isobit_server::{Listener, Models, Named};

use crate::interrupt::Deferral;
use crate::options::{CacheArgs, ModelArgs, loading, note_bounded};
use crate::output;

const KEY_VARIABLE: &str = "ISOBIT_API_KEY";
const MAX_KEY_FILE_BYTES: u64 = 1 << 20;

/// Serve OpenAI's API, with answers that do not depend on the load
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  isobit serve --model HuggingFaceTB/SmolLM2-360M-Instruct\n  \
isobit serve --embedding-model sentence-transformers/all-MiniLM-L6-v2\n  ISOBIT_API_KEY=… isobit serve --host 0.0.0.0")]
pub(crate) struct Serve {
    /// The address to listen on; any but loopback needs a key
    #[arg(long, value_name = "IP", default_value = "127.0.0.1", value_parser = address)]
    host: IpAddr,
    /// 0 takes any free port
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// A key that clients must give; repeat for more. Other users can see arguments, so prefer ISOBIT_API_KEY or a file
    #[arg(long, value_name = "KEY")]
    api_key: Vec<String>,
    /// A file with a key on each line; keys share no cached prefix
    #[arg(long, value_name = "F")]
    api_key_file: Option<PathBuf>,
    /// The name that requests give the model, and that receipts have in place of its path [default: that of --lora-adapter or --model]
    #[arg(long, value_name = "NAME")]
    served_model_name: Option<String>,
    /// Also serve this text encoder, or without --model, only it
    #[arg(long, value_name = "MODEL")]
    embedding_model: Option<PathBuf>,
    /// How many answers are computed at a time; this changes no bit [default: 32]
    #[arg(long, value_name = "N")]
    batch: Option<usize>,
    #[command(flatten)]
    cache: CacheArgs,
    /// The seconds that a client may take to send a request, or to read more of a response
    #[arg(long, value_name = "S", default_value_t = 30, value_parser = clap::value_parser!(u32).range(1..))]
    client_timeout: u32,
    /// Do not meter or estimate energy
    #[arg(long)]
    no_energy: bool,
    #[command(flatten)]
    model: ModelArgs,
}

fn address(text: &str) -> Result<IpAddr, &'static str> {
    if text == "localhost" {
        return Ok(Ipv4Addr::LOCALHOST.into());
    }
    text.parse().map_err(|_| "give an IP address, such as 127.0.0.1, ::1 or 0.0.0.0")
}

fn check_key(key: &str) -> Result<()> {
    if key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(Error::invalid(
            "an API key must be one or more ASCII letters, digits and signs, with no spaces",
        ));
    }
    Ok(())
}

impl Serve {
    pub(crate) fn run(self) -> Result<ExitCode> {
        let timeout = Duration::from_secs(self.client_timeout.into());
        let listener =
            Listener::bind(SocketAddr::new(self.host, self.port), &self.keys()?, timeout)?;
        let models = self.load()?;
        let names = [
            models.language.as_ref().map(|own| &*own.name),
            models.embedding.as_ref().map(|own| &*own.name),
        ];
        let names = Vec::from_iter(names.into_iter().flatten()).join(" and ");

        let deferral =
            Deferral::new("finishing the answers that have begun; another signal stops at once");
        let on_ready =
            |address| output::note(format_args!("serving {names} at http://{address}/v1"));
        listener.serve(models, on_ready, || deferral.is_waiting())?;
        Ok(ExitCode::SUCCESS)
    }

    fn keys(&self) -> Result<Vec<String>> {
        let mut keys = self.api_key.clone();
        if let Some(key) = std::env::var_os(KEY_VARIABLE) {
            keys.push(key.to_string_lossy().into());
        }
        for key in &keys {
            check_key(key)
                .map_err(|error| error.about(format_args!("--api-key or {KEY_VARIABLE}")))?;
        }
        if let Some(path) = &self.api_key_file {
            let file = std::fs::File::open(path).map_err(|error| Error::file(path, error))?;
            let text = read_text(file, MAX_KEY_FILE_BYTES).map_err(|error| error.in_file(path))?;
            if text.trim().is_empty() {
                return Err(Error::io(path, "has no keys"));
            }
            for (number, key) in
                (1..).zip(text.lines().map(str::trim)).filter(|(_, key)| !key.is_empty())
            {
                check_key(key)
                    .map_err(|error| error.about(format_args!("line {number}")).in_file(path))?;
                keys.push(key.into());
            }
        }
        Ok(keys)
    }

    fn load(&self) -> Result<Models> {
        let source = &self.model.source;
        let has_language = source.given_model().is_some() || self.embedding_model.is_none();
        let own_flags = [("--batch", self.batch.is_some()), ("--cache-mb", self.cache.is_given())];
        let mut flags = source.decoder_flags().into_iter().chain(own_flags);
        if !has_language && let Some((flag, _)) = flags.find(|&(_, is_given)| is_given) {
            return Err(Error::invalid(format!(
                "{flag} is for a language model; give --model too"
            )));
        }
        let name_of = |path: &Path| path.display().to_string();
        let mut served_name = self.served_model_name.clone();
        let device = self.model.device.open()?;
        let mut models = Models {
            language: None,
            embedding: None,
            hides_paths: served_name.is_some(),
            width: self.batch.unwrap_or(32),
            meters_energy: !self.no_energy,
        };
        if has_language {
            let options =
                self.cache.apply(source.options(self.model.device.compile())).for_receipts(true);
            let model = Model::load_with(source.model(), &device, &options)?;
            note_bounded(&model.bounded_kernels());
            // Clients must not take a tuned model for its base.
            let name = name_of(source.separate_adapter().unwrap_or(source.model()));
            models.language = Some(Named { name: served_name.take().unwrap_or(name), model });
        }
        if let Some(path) = &self.embedding_model {
            let compile = self.model.device.compile();
            let options = if has_language { loading(compile) } else { source.options(compile) };
            let model = Embedder::load_with(path, &device, &options)?;
            note_bounded(&model.bounded_kernels());
            models.embedding = Some(Named { name: served_name.unwrap_or(name_of(path)), model });
        }
        Ok(models)
    }
}
