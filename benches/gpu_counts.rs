//! Counts what decides the speed of the CUDA kernels, on the PTX emulator, and prints the tables of `docs/cuda.md`.
//!
//! It fails if a count misses its target, or if that page has other tables. Nothing here is a time.

use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::{env, fs};

use isobit::extend::Registry;
use isobit::internal::random_tensor;
use isobit::models::{GenerateOptions, Model};
use isobit::{Attrs, DType, Device, DeviceOptions, Graph, Ops, Tensor, TensorType};
use serde::Deserialize;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const COUNTS: &str = "ISOBIT_EMULATOR_COUNTS";
const SECTOR_BYTES: f64 = 32.0;

#[derive(Deserialize)]
struct Launch {
    kernel: String,
    blocks: u64,
    buffers: Vec<Buffer>,
}

#[derive(Deserialize)]
struct Buffer {
    size: usize,
    loads: Traffic,
}

#[derive(Deserialize)]
struct Traffic {
    bytes: f64,
    vector_bytes: f64,
    sectors: f64,
}

impl Launch {
    /// The loads from the largest buffer that the launch reads, which holds the weights or the cache.
    fn main_loads(&self) -> &Traffic {
        let read = self.buffers.iter().filter(|buffer| buffer.loads.bytes > 0.0);
        &read.max_by_key(|buffer| buffer.size).expect("the launch reads a buffer").loads
    }
}

struct Counter {
    device: Device,
    file: PathBuf,
    misses: Vec<String>,
}

impl Counter {
    fn launches(&self, work: impl FnOnce() -> Result<()>) -> Result<Vec<Launch>> {
        fs::write(&self.file, "")?;
        work()?;
        fs::read_to_string(&self.file)?
            .lines()
            .map(|line| Ok(serde_json::from_str(line)?))
            .collect()
    }

    fn expect(&mut self, holds: bool, target: String) {
        if !holds {
            self.misses.push(target);
        }
    }

    /// The product's own launch, for `[rows, k]` times a constant `[n, k]`, and the bytes of that constant.
    fn product(&self, op: &str, dtype: DType, [rows, k, n]: [usize; 3]) -> Result<(Launch, f64)> {
        let x = random_tensor(TensorType::new(DType::F32, [rows, k])?, 0)?;
        let weight = random_tensor(TensorType::new(dtype, [n, k])?, 1)?;
        let bytes = weight.ty().byte_len() as f64;
        let mut g = Graph::new();
        let input = g.input("x", DType::F32, [rows, k])?;
        let weight = g.constant(weight);
        let y =
            if op == "matmul" { g.linear(input, weight)? } else { g.linear_int8(input, weight)? };
        g.output("y", y)?;
        let program = self.device.compile(&g)?;
        let launches = self.launches(|| Ok(program.run(&[("x", &x)]).map(drop)?))?;
        let own = launches.into_iter().find(|launch| launch.kernel.contains(op));
        Ok((own.ok_or("the product has no launch")?, bytes))
    }

    /// The kernels of a decode step: in each layer, and outside the layers.
    fn step_rows(&mut self) -> Result<Vec<String>> {
        let mut rows = Vec::new();
        for (name, sequences) in [("random:135m", 1), ("random:tiny", 32)] {
            let model = Model::load(name, &self.device)?;
            let mut batch = model.batch(sequences)?;
            for token in 0..sequences as u32 {
                batch.add(&[token], &GenerateOptions::new().max_tokens(3).hash(false))?;
            }
            let mut step =
                || Ok(batch.step().into_iter().try_for_each(|(_, token)| token.map(drop))?);
            // The first step also uploads the weights.
            step()?;
            let launches = self.launches(step)?;
            let is_scores = |&index: &usize| launches[index].kernel.ends_with("attention_scores");
            let layers: Vec<usize> = (0..launches.len()).filter(is_scores).collect();
            let per_layer =
                layers.windows(2).map(|pair| pair[1] - pair[0]).max().ok_or("no layers")?;
            let others = launches.len() - per_layer * layers.len();
            let work = format!("Kernels in a decode step of `{name}`, batch {sequences}");
            self.expect(per_layer <= 10, work.clone());
            rows.push(format!(
                "| {work} | {per_layer} a layer, and {others} more | ≤ 10 a layer |"
            ));
        }
        Ok(rows)
    }

    fn grid_row(&mut self) -> Result<String> {
        let mut blocks = Vec::new();
        for (op, dtype) in
            [("matmul", DType::BF16), ("matmul", DType::Q4K), ("linear_int8", DType::Q4K)]
        {
            blocks.push(self.product(op, dtype, [1, 4096, 4096])?.0.blocks);
        }
        let work = "Blocks of a 4096 × 4096 matrix-vector product: bf16, q4_k, and q4_k with int8";
        self.expect(blocks.iter().all(|&blocks| blocks >= 264), work.into());
        Ok(format!("| {work} | {}, {} and {} | ≥ 264 |", blocks[0], blocks[1], blocks[2]))
    }

    /// One query of 32 heads of 128, over 4096 keys in 8 KV heads.
    fn attention_rows(&mut self, op: &str) -> Result<Vec<String>> {
        let floats = |shape: &[usize]| random_tensor(TensorType::new(DType::F32, shape)?, 0);
        let visible = Tensor::new([1], &[4096])?;
        let inputs = if op == "attention" {
            let cache = floats(&[8, 4096, 128])?;
            vec![floats(&[32, 1, 128])?, cache.clone(), cache, visible]
        } else {
            let pool = floats(&[8, 32, 128, 128])?;
            let table = Tensor::new([1, 32], &Vec::from_iter((0..32).rev()))?;
            vec![floats(&[1, 32, 128])?, pool.clone(), pool, visible, table]
        };
        let cache_bytes = inputs[1].ty().byte_len() as f64;
        let launches =
            self.launches(|| Ok(self.device.eval(op, &inputs, &Attrs::new()).map(drop)?))?;
        let find = |name| launches.iter().find(|launch| launch.kernel.ends_with(name));
        let (Some(k), Some(v)) = (find("_scores"), find("_values")) else {
            return Err("attention has other launches".into());
        };
        let [k_reads, v_reads] =
            [k, v].map(|own| SECTOR_BYTES * own.main_loads().sectors / cache_bytes);
        let work = format!("Decode `{op}`, 4,096 keys, 8 KV heads");
        self.expect(k.blocks.min(v.blocks) >= 128 && k_reads.max(v_reads) <= 1.1, work.clone());
        Ok(vec![
            format!("| {work}: blocks for K and for V | {} and {} | ≥ 128 |", k.blocks, v.blocks),
            format!(
                "| The same: times that K and V are read | {k_reads:.2} and {v_reads:.2} | ≤ 1.1 |"
            ),
        ])
    }

    /// The worst of each count over a type's shapes and kinds of activations.
    fn weights_row(&mut self, dtype: DType) -> Result<String> {
        // 576 ends inside a chunk. Small blocks are then padded most.
        let short_k = 576usize.next_multiple_of(dtype.block_len());
        let shapes = [[1, 4096, 256], [2, short_k, 256], [7, short_k, 256], [16, 4096, 256]];
        let mut reads: f64 = 0.0;
        let mut used: f64 = 1.0;
        let mut wide: f64 = 1.0;
        for op in &["matmul", "linear_int8"][..1 + usize::from(dtype.is_block())] {
            for shape in shapes {
                let (launch, bytes) = self.product(op, dtype, shape)?;
                let loads = launch.main_loads();
                reads = reads.max(SECTOR_BYTES * loads.sectors / bytes);
                used = used.min(loads.bytes / (SECTOR_BYTES * loads.sectors));
                wide = wide.min(loads.vector_bytes / loads.bytes);
            }
        }
        self.expect(reads <= 1.05 && used >= 0.9, format!("Weights of {dtype}"));
        Ok(format!("| {dtype} | {reads:.3} | {:.0}% | {:.0}% |", 100.0 * used, 100.0 * wide))
    }

    fn tables(&mut self) -> Result<[String; 2]> {
        let mut work = vec!["| Work | Count | Target |\n|---|---|---|".to_string()];
        work.extend(self.step_rows()?);
        work.push(self.grid_row()?);
        for op in ["paged_attention", "attention"] {
            work.extend(self.attention_rows(op)?);
        }
        let heading =
            "| Weights | Times read (≤ 1.05) | Used of each sector (≥ 90%) | In 16-byte loads |";
        let mut weights = vec![format!("{heading}\n|---|---|---|---|")];
        for &dtype in [DType::F32, DType::F16, DType::BF16].iter().chain(DType::BLOCKS) {
            weights.push(self.weights_row(dtype)?);
        }
        Ok([work, weights].map(|rows| rows.join("\n")))
    }
}

/// Runs this program again, with the emulator as `libcuda.so`. Cargo builds that beside it, on Linux.
fn run_on_emulator() -> Result<ExitCode> {
    let program = env::current_exe()?;
    let folder = tempfile::tempdir()?;
    let emulator = program.with_file_name("libisobit_cuda_emulator.so");
    fs::copy(emulator, folder.path().join("libcuda.so"))?;
    let status = Command::new(program)
        .env("LD_LIBRARY_PATH", folder.path())
        .env("ISOBIT_EMULATOR_CAPABILITY", "90")
        .env(COUNTS, folder.path().join("counts.jsonl"))
        .status()?;
    Ok(if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn main() -> Result<ExitCode> {
    let Some(file) = env::var_os(COUNTS) else { return run_on_emulator() };
    // The launches of self-tests would be counted too.
    let device = Device::open_untested(Registry::linked()?, "cuda", &DeviceOptions::new())?;
    let mut counter = Counter { device, file: file.into(), misses: Vec::new() };
    let page = fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/cuda.md"))?;
    for table in counter.tables()? {
        println!("{table}\n");
        counter.expect(page.contains(&table), "docs/cuda.md has these counts".into());
    }
    for miss in &counter.misses {
        eprintln!("missed: {miss}");
    }
    Ok(if counter.misses.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
