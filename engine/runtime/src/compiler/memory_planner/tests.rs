//! The planner's choices on small graphs. In a listing, `%1 = %0` reads arena buffer 0 and writes buffer 1.

use isobit_core::{DType, Graph, Result, Tensor, Value};
use isobit_ops::Ops;

use crate::testing::{FakeKernel, device_with, f32_input, listing, plan, reference, vector};

fn planned(graph: &Graph) -> Result<Vec<String>> {
    Ok(listing(&plan(&reference(), graph)?))
}

/// Declares the inputs `part` and `at`, and writes the one into `target` at the other.
fn write_into(g: &mut Graph, target: Value) -> Result<Value> {
    let part = f32_input(g, "part", &[1])?;
    let at = g.input("at", DType::I32, [1])?;
    g.write(target, part, at, 0)
}

mod buffer_reuse {
    use super::*;

    #[test]
    fn a_pipeline_alternates_between_two_buffers() -> Result<()> {
        let mut g = Graph::new();
        let mut y = f32_input(&mut g, "x", &[4])?;
        for _ in 0..4 {
            y = g.neg(y)?;
        }
        g.output("y", y)?;
        assert_eq!(planned(&g)?, ["neg: %0 = x", "neg: %1 = %0", "neg: %0 = %1", "neg: %1 = %0"]);
        Ok(())
    }

    #[test]
    fn the_buffer_of_an_output_is_not_reused() -> Result<()> {
        let mut g = Graph::new();
        let x = f32_input(&mut g, "x", &[4])?;
        let first = g.neg(x)?;
        g.output("first", first)?;
        let second = g.abs(first)?;
        let third = g.sqrt(second)?;
        g.output("third", third)?;
        assert_eq!(planned(&g)?, ["neg: %0 = x", "abs: %1 = %0", "sqrt: %2 = %1"]);
        Ok(())
    }

    #[test]
    fn a_view_keeps_its_value_live() -> Result<()> {
        let mut g = Graph::new();
        let x = f32_input(&mut g, "x", &[4])?;
        let first = g.neg(x)?;
        let view = g.reshape(first, &[1, 4])?;
        let second = g.abs(first)?;
        let third = g.sqrt(second)?;
        let y = g.add(view, third)?;
        g.output("y", y)?;
        let expected = ["neg: %0 = x", "abs: %1 = %0", "sqrt: %2 = %1", "add: %1 = %0, %2"];
        assert_eq!(planned(&g)?, expected);
        Ok(())
    }

    #[test]
    fn scratch_memory_has_a_buffer_of_its_own_for_one_launch() -> Result<()> {
        let with_scratch = FakeKernel::new("scratch-abs", "abs", 1)
            .adjusted(|lowering| Ok(lowering.with_scratch(16)));
        let mut g = Graph::new();
        let x = f32_input(&mut g, "x", &[4])?;
        let negated = g.neg(x)?;
        let magnitude = g.abs(negated)?;
        let y = g.add(negated, magnitude)?;
        g.output("y", y)?;

        let plan = plan(&device_with(&[with_scratch]), &g)?;
        assert_eq!(listing(&plan), ["neg: %0 = x", "scratch-abs: %1 = %0", "add: %2 = %0, %1"]);
        assert_eq!(plan.memory.scratch_buffer(1), Some(2));
        Ok(())
    }

    /// Frees a buffer for each of `free_lens` f32 elements, and then asks for one of `len`. Gives the index of the free
    /// buffer that was taken, if any, and the elements that the chosen buffer holds.
    fn request(free_lens: &[usize], len: usize) -> Result<(Option<usize>, usize)> {
        let mut g = Graph::new();
        let mut temporaries = Vec::new();
        for (number, &free_len) in free_lens.iter().enumerate() {
            let x = f32_input(&mut g, &format!("x{number}"), &[free_len])?;
            temporaries.push(g.neg(x)?);
        }
        let joined = g.concat(&temporaries, 0)?;
        g.output("joined", joined)?;
        let x = f32_input(&mut g, "x", &[len])?;
        let y = g.abs(x)?;
        g.output("y", y)?;

        let memory = plan(&reference(), &g)?.memory;
        let buffer = memory.buffer(y);
        let taken = temporaries.iter().position(|&temporary| memory.buffer(temporary) == buffer);
        Ok((taken, memory.buffer_sizes()[buffer] / size_of::<f32>()))
    }

    #[test]
    fn the_smallest_free_buffer_that_fits_is_taken() -> Result<()> {
        assert_eq!(request(&[300, 99, 120, 200], 100)?, (Some(2), 120));
        Ok(())
    }

    #[test]
    fn a_free_buffer_of_more_than_four_times_the_size_is_left() -> Result<()> {
        assert_eq!(request(&[400, 1], 100)?, (Some(0), 400));
        assert_eq!(request(&[401, 1], 100)?, (None, 100));
        Ok(())
    }

    #[test]
    fn a_free_buffer_that_is_up_to_a_quarter_too_small_is_enlarged() -> Result<()> {
        assert_eq!(request(&[80, 90], 100)?, (Some(1), 100));
        assert_eq!(request(&[75, 1], 100)?, (Some(0), 100));
        assert_eq!(request(&[74, 1], 100)?, (None, 100));
        Ok(())
    }

    /// The number of buffers for `count` launches of `neg` and then as many of `abs`, each on one result of `neg`.
    fn buffers_for_independent_launches(count: usize, len: usize) -> Result<usize> {
        let mut g = Graph::new();
        let mut negated = Vec::new();
        for number in 0..count {
            let x = f32_input(&mut g, &format!("x{number}"), &[len])?;
            negated.push(g.neg(x)?);
        }
        for (number, value) in negated.into_iter().enumerate() {
            let y = g.abs(value)?;
            g.output(&number.to_string(), y)?;
        }
        Ok(plan(&reference(), &g)?.memory.buffer_sizes().len())
    }

    #[test]
    fn independent_launches_of_one_op_share_no_small_buffer() -> Result<()> {
        let len_of_32_kib = 8192;
        assert_eq!(buffers_for_independent_launches(3, len_of_32_kib)?, 3 + 3);
        assert_eq!(buffers_for_independent_launches(3, len_of_32_kib + 1)?, 3 + 1);
        Ok(())
    }

    #[test]
    fn at_most_64_releases_are_deferred() -> Result<()> {
        assert_eq!(buffers_for_independent_launches(100, 1)?, 100 + 64);
        Ok(())
    }
}

mod in_place_ops {
    use super::*;

    #[test]
    fn the_last_use_of_a_computed_value_is_overwritten() -> Result<()> {
        let mut g = Graph::new();
        let x = f32_input(&mut g, "x", &[4])?;
        let target = g.neg(x)?;
        let earlier_reader = g.abs(target)?;
        g.output("earlier", earlier_reader)?;
        let y = write_into(&mut g, target)?;
        g.output("y", y)?;
        assert_eq!(planned(&g)?, ["neg: %0 = x", "abs: %1 = %0", "write: %0 = %0, part, at"]);
        Ok(())
    }

    #[test]
    fn a_value_that_is_read_later_through_a_view_is_copied_first() -> Result<()> {
        let mut g = Graph::new();
        let x = f32_input(&mut g, "x", &[4])?;
        let target = g.neg(x)?;
        let view = g.reshape(target, &[1, 4])?;
        let written = write_into(&mut g, target)?;
        let y = g.add(view, written)?;
        g.output("y", y)?;
        let expected =
            ["neg: %0 = x", "copy: %1 = %0", "write: %1 = %1, part, at", "add: %2 = %0, %1"];
        assert_eq!(planned(&g)?, expected);
        Ok(())
    }

    #[test]
    fn an_output_is_copied_first() -> Result<()> {
        let mut g = Graph::new();
        let x = f32_input(&mut g, "x", &[4])?;
        let target = g.neg(x)?;
        g.output("target", target)?;
        let y = write_into(&mut g, target)?;
        g.output("y", y)?;
        assert_eq!(planned(&g)?, ["neg: %0 = x", "copy: %1 = %0", "write: %1 = %1, part, at"]);
        Ok(())
    }

    #[test]
    fn a_value_that_the_same_launch_also_reads_is_copied_first() -> Result<()> {
        let mut g = Graph::new();
        let x = f32_input(&mut g, "x", &[4])?;
        let at = g.input("at", DType::I32, [1])?;
        let target = g.neg(x)?;
        let y = g.write(target, target, at, 0)?;
        g.output("y", y)?;
        assert_eq!(planned(&g)?, ["neg: %0 = x", "copy: %1 = %0", "write: %1 = %1, %0, at"]);
        Ok(())
    }

    #[test]
    fn an_input_a_constant_or_a_state_that_is_not_assigned_is_copied_first() -> Result<()> {
        for name in ["input", "const1", "state"] {
            let mut g = Graph::new();
            let input = f32_input(&mut g, "input", &[2])?;
            let constant = g.constant(vector(&[1.0, 2.0]));
            let state = g.state("state", DType::F32, [2])?;
            let target = match name {
                "input" => input,
                "const1" => constant,
                _ => state,
            };
            let y = write_into(&mut g, target)?;
            g.output("y", y)?;
            assert_eq!(planned(&g)?, [&format!("copy: %0 = {name}"), "write: %0 = %0, part, at"]);
        }
        Ok(())
    }
}

mod state {
    use super::*;

    #[test]
    fn a_kv_cache_is_updated_and_read_without_a_copy() -> Result<()> {
        let mut g = Graph::new();
        let cache = g.state("cache", DType::F32, [4])?;
        let written = write_into(&mut g, cache)?;
        g.assign(cache, written)?;
        let y = g.neg(written)?;
        g.output("y", y)?;
        assert_eq!(planned(&g)?, ["write: cache = cache, part, at", "neg: %0 = cache"]);
        Ok(())
    }

    #[test]
    fn a_result_that_is_stored_in_state_is_copied_out() -> Result<()> {
        let mut g = Graph::new();
        let cache = g.state("cache", DType::F32, [2])?;
        let written = write_into(&mut g, cache)?;
        g.assign(cache, written)?;
        g.output("y", written)?;

        let mut instance = reference().compile(&g)?.instance()?;
        instance.set_values("part", &[7.0f32])?;
        instance.set_values("at", &[1])?;
        instance.step()?;
        instance.state().set("cache", &Tensor::new([2], &[1.0f32, 1.0])?)?;
        assert_eq!(instance.get("y")?, vector(&[0.0, 7.0]));
        Ok(())
    }

    #[test]
    fn two_states_can_swap() -> Result<()> {
        let mut g = Graph::new();
        let a = g.state("a", DType::F32, [1])?;
        let b = g.state("b", DType::F32, [1])?;
        g.assign(a, b)?;
        g.assign(b, a)?;

        let mut instance = reference().compile(&g)?.instance()?;
        instance.state().set("a", &vector(&[1.0]))?;
        instance.state().set("b", &vector(&[2.0]))?;
        instance.step()?;
        assert_eq!(instance.state().get("a")?, vector(&[2.0]));
        assert_eq!(instance.state().get("b")?, vector(&[1.0]));
        Ok(())
    }

    #[test]
    fn each_state_is_stored_early_so_that_the_next_values_share_a_buffer() -> Result<()> {
        let mut g = Graph::new();
        for name in ["a", "b"] {
            let state = g.state(name, DType::F32, [4])?;
            let next = g.neg(state)?;
            g.assign(state, next)?;
        }
        assert_eq!(planned(&g)?, ["neg: %0 = a", "copy: a = %0", "neg: %0 = b", "copy: b = %0"]);
        Ok(())
    }

    #[test]
    fn a_state_whose_old_value_is_not_read_is_written_directly() -> Result<()> {
        let mut g = Graph::new();
        let x = g.input("x", DType::F32, [4])?;
        let state = g.state("state", DType::F32, [4])?;
        let next = g.neg(x)?;
        g.assign(state, next)?;
        g.output("y", next)?;
        assert_eq!(planned(&g)?, ["neg: state = x", "copy: %0 = state"]);
        Ok(())
    }

    #[test]
    fn a_state_is_not_stored_until_its_old_value_has_been_read() -> Result<()> {
        let mut g = Graph::new();
        let state = g.state("state", DType::F32, [4])?;
        let next = g.neg(state)?;
        g.assign(state, next)?;
        let y = g.abs(state)?;
        g.output("y", y)?;
        assert_eq!(planned(&g)?, ["neg: %0 = state", "abs: %1 = state", "copy: state = %0"]);
        Ok(())
    }
}
