//! Joules, with a counter that the test moves and with none.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde_json::Value;

use crate::command;

const GENERATE: &str = "generate hello --model random:tiny --max-tokens 8";
const TRAIN: &str =
    "train --model random:tiny --data data.txt --steps 2 --batch 1 --seq 8 -o tuned --overwrite";
const BENCH: &str = "bench --model random:tiny --prefill 8 --decode 8";
const CONFORM: &str =
    "conform --energy --backend reference --backend cpu --op neg --op add_products";

/// Stdout and stderr, with the folder as the tree of RAPL zones.
fn shown(folder: &Path, line: &str) -> (String, String) {
    let output = command(folder, line).env("ISOBIT_POWERCAP", folder).output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(output.status.success(), "{line}: {stderr}");
    (stdout, stderr)
}

fn json(folder: &Path, line: &str) -> Value {
    serde_json::from_str(&shown(folder, &format!("{line} --json")).0).unwrap()
}

fn folder() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("data.txt"), "some words to learn from, and then some more")
        .unwrap();
    std::fs::write(folder.path().join("prompts.jsonl"), "\"a\"\n\"b\"\n").unwrap();
    folder
}

/// The word after each unit of energy or power.
fn labels(text: &str) -> Vec<&str> {
    let words: Vec<&str> = text.split(|c: char| c.is_whitespace() || "<>,;)".contains(c)).collect();
    let is_unit =
        |word: &str| ["J", "W"].contains(&word.trim_start_matches(['M', 'k', 'm', 'µ', 'n']));
    words.windows(2).filter(|pair| is_unit(pair[0])).map(|pair| pair[1]).collect()
}

/// The source beside each number of joules or watts.
fn sources(value: &Value) -> Vec<&str> {
    let inner = value.as_object().into_iter().flat_map(|object| object.iter());
    let is_figure = |(key, value): (&String, &Value)| {
        value.is_number() && (key.contains("joules") || key.contains("watts"))
    };
    let own = inner.clone().any(is_figure).then(|| value["source"].as_str().unwrap_or("no source"));
    let inner = inner.map(|(_, value)| value).chain(value.as_array().into_iter().flatten());
    own.into_iter().chain(inner.flat_map(sources)).collect()
}

#[test]
fn with_no_meter_every_figure_says_estimated() {
    let folder = folder();
    let folder = folder.path();
    let read = |name: &str| std::fs::read_to_string(folder.join(name)).unwrap();
    let expect = |what: &str, labels: Vec<&str>| {
        assert!(
            !labels.is_empty() && labels.iter().all(|&label| label == "estimated"),
            "{what}: {labels:?}"
        );
    };
    let (by_op, conform) = (format!("{BENCH} --by-op"), format!("{CONFORM} --html page.html"));
    let (one_op, many) = (
        "bench --op exp --shape 64",
        "generate --model random:tiny --max-tokens 2 --prompts prompts.jsonl",
    );
    for line in [GENERATE, TRAIN, &by_op, one_op, &conform, "energy", many] {
        let text = <[String; 2]>::from(shown(folder, line)).join("\n");
        expect(line, labels(&text));
        assert!(
            text.contains("meter unavailable: ") && !text.contains("measured"),
            "{line}: {text}"
        );
        if line != many {
            expect(line, sources(&json(folder, line)));
        }
    }
    expect("the page", labels(&read("page.html")));
    assert!(!read("page.html").contains("bar solid"));
    for line in [GENERATE, TRAIN, BENCH, one_op, many] {
        shown(folder, &format!("{line} --trace trace.json"));
        assert!(read("trace.json").contains("\"kernel\":\"cpu/"), "{line}");
        expect(line, sources(&serde_json::from_str(&read("trace.json")).unwrap()));
    }
}

#[test]
fn conform_times_every_kernel_that_passed_on_the_same_case() {
    let report = json(folder().path(), CONFORM);
    let timed = |device: &Value| {
        let benchmarks = device["benchmarks"].as_array().unwrap().iter();
        benchmarks
            .map(|b| (b["case"].as_str().unwrap().to_string(), b["gflop_s"].is_number()))
            .collect::<Vec<_>>()
    };
    let [neg, products] =
        [("neg/f32/65537/ordinary", false), ("add_products/f32/2x576x128x576/ordinary", true)]
            .map(|(case, is_product)| (case.to_string(), is_product));
    let devices = report["energy"].as_array().unwrap();
    assert_eq!(timed(&devices[0]), std::slice::from_ref(&neg));
    assert_eq!(timed(&devices[1]), [neg, products]);
}

/// The integral of a power that swings between 20 and 60 W, and back, every 1.4 s.
fn joules_until(unix_time: f64) -> f64 {
    let (swings, rest) = ((unix_time / 0.7).floor(), unix_time.rem_euclid(0.7));
    let (from, slope) = if swings % 2.0 == 0.0 { (20.0, 40.0 / 0.7) } else { (60.0, -40.0 / 0.7) };
    28.0 * swings + from * rest + slope * rest * rest / 2.0
}

/// Runs `test` while a package's counter steps every 20 ms. It wraps every second or so.
fn with_counter<T>(folder: &Path, test: impl FnOnce() -> T) -> T {
    const RANGE: u64 = 50_000_000;
    let (zone, done) = (folder.join("intel-rapl:0"), AtomicBool::new(false));
    std::fs::create_dir(&zone).unwrap();
    std::fs::write(zone.join("name"), "package-0\n").unwrap();
    std::fs::write(zone.join("max_energy_range_uj"), RANGE.to_string()).unwrap();
    let step = || {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap();
        std::fs::write(
            zone.join("next"),
            ((1e6 * joules_until(now.as_secs_f64())) as u64 % RANGE).to_string(),
        )
        .unwrap();
        std::fs::rename(zone.join("next"), zone.join("energy_uj")).unwrap();
        std::thread::sleep(Duration::from_micros(20_000 - u64::from(now.subsec_micros()) % 20_000));
    };
    step();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Relaxed) {
                step()
            }
        });
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(test));
        done.store(true, Relaxed);
        result.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

#[test]
fn bench_reports_a_counters_integral_and_shares_it_among_ops() {
    let folder = folder();
    let result = with_counter(folder.path(), || {
        json(folder.path(), "bench --model random:tiny --prefill 0 --decode 16 --seconds 3")
    });
    let (energy, number) = (&result["energy"]["decode"], |value: &Value| value.as_f64().unwrap());
    let (start, total) = (number(&energy["started"]), number(&energy["total"]["joules"]));
    let integral = joules_until(start + number(&energy["seconds"])) - joules_until(start);
    assert!((total / integral - 1.0).abs() < 0.05, "{total} against {integral}");
    assert_eq!(sources(&energy["total"]), ["measured"]);
    assert_eq!(
        (sources(&energy["per_token"]), sources(&result["energy"]["idle"])),
        (vec!["measured"], vec!["measured"; 2])
    );
    assert!(
        (number(&energy["per_token"]["joules"]) * number(&energy["tokens"]) / total - 1.0).abs()
            < 1e-9
    );

    let ops = energy["ops"].as_array().unwrap();
    assert!(
        ops.iter().any(|op| op["op"] == "matmul")
            && ops.iter().all(|op| op["source"] == "attributed")
    );
    assert!((ops.iter().map(|op| number(&op["joules"])).sum::<f64>() / total - 1.0).abs() < 1e-9);
}

#[test]
fn metering_changes_no_hash_and_a_short_run_is_not_called_measured() {
    let folder = folder();
    with_counter(folder.path(), || {
        for line in [GENERATE, TRAIN] {
            let [off, on, traced] = [" --no-energy", "", " --trace trace.json"]
                .map(|flag| json(folder.path(), &format!("{line}{flag}")));
            assert!(off["energy"].is_null() && off["hash"].is_string());
            assert_eq!((&on["hash"], &traced["hash"]), (&off["hash"], &off["hash"]));
        }
        let energy = &json(folder.path(), GENERATE)["energy"]["decode"];
        assert!(
            energy["total"]["source"] == "estimated" || energy["seconds"].as_f64() > Some(0.5),
            "{energy}"
        );
    });
}

#[test]
fn the_users_coefficients_are_used_and_bad_settings_are_refused() {
    let folder = folder();
    let run = |line: &str, model: &str| {
        std::fs::write(folder.path().join("model.json"), model).unwrap();
        let mut command = command(folder.path(), line);
        let output = command
            .envs([("ISOBIT_POWERCAP", "."), ("ISOBIT_ENERGY_MODEL", "model.json")])
            .output()
            .unwrap();
        (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
    };
    assert!(run("energy", r#"{"cpu": {"idle_watts": 3.5}}"#).1.contains("idle 3.50 W estimated"));
    for (line, model, words) in [
        (GENERATE, "{\"npu\": {}}", "model.json: `npu` is not"),
        (TRAIN, "[]", "model.json: not an energy model"),
        (CONFORM, "", "model.json: not an energy model"),
        ("energy --fit fitted.json", "{}", "fitting needs a meter: . has no RAPL zone"),
        (&format!("{GENERATE} --trace absent/trace.json"), "{}", "its folder does not exist"),
        (&format!("{TRAIN} --trace data.txt"), "{}", "is the training data"),
        (&format!("{TRAIN} --trace same --receipt ./same"), "{}", "both --receipt and --trace"),
        (&format!("{GENERATE} --trace same --receipt same"), "{}", "both --receipt and --trace"),
        (
            "generate --prompts prompts.jsonl --trace prompts.jsonl",
            "{}",
            "both --prompts and --trace",
        ),
        (&format!("{BENCH} --seconds nan"), "{}", "give a number of seconds"),
    ] {
        let (code, text) = run(line, model);
        assert!(code == Some(2) && text.contains(words), "{line}: {text}");
    }
}
