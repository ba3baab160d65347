//! Generated programs with far more live values than a core has registers, against the same computation in Rust.

use std::array::from_fn;

use vttc_kernels::{Builder, Scalar, Vector, X};
use vttc_plan::lane::CELLS;
use vttc_testkit::Random;

use super::{ITEMS, Trial, assert_give, run};

/// Its numbers are those of variables.
enum Action {
    Mix([usize; 4]),
    When([usize; 2], Vec<Action>),
    /// Runs up to three times, as the first says, and adds the index to the second after each.
    Each([usize; 2], Vec<Action>),
}

fn actions(random: &mut Random, variables: usize, depth: usize) -> Vec<Action> {
    let action = |_| {
        let picks @ [a, b, _, _] = from_fn(|_| random.below(variables));
        match random.below(if depth == 0 { 1 } else { 4 }) {
            0 | 1 => Action::Mix(picks),
            2 => Action::When([a, b], actions(random, variables, depth - 1)),
            _ => Action::Each([a, b], actions(random, variables, depth - 1)),
        }
    };
    (0..6).map(action).collect()
}

fn record_actions<'b>(builder: &'b Builder, actions: &[Action], v: &[Scalar<'b>]) {
    for action in actions {
        match *action {
            Action::Mix([to, a, b, c]) => v[to].set((v[a] - v[b] * 3u32) ^ (v[c] >> 5u32) ^ v[to]),
            Action::When([a, b], ref body) => builder.when(v[a].less(v[b]), || record_actions(builder, body, v)),
            Action::Each([count, sum], ref body) => builder.each(v[count] & 3u32, |index| {
                record_actions(builder, body, v);
                v[sum].increase(index);
            }),
        }
    }
}

fn perform(actions: &[Action], v: &mut [u32]) {
    for action in actions {
        match *action {
            Action::Mix([to, a, b, c]) => v[to] ^= v[a].wrapping_sub(v[b].wrapping_mul(3)) ^ (v[c] >> 5),
            Action::When([a, b], ref body) if (v[a] as i32) < v[b] as i32 => perform(body, v),
            Action::When(..) => {}
            Action::Each([count, sum], ref body) => (0..v[count] & 3).for_each(|index| {
                perform(body, v);
                v[sum] = v[sum].wrapping_add(index);
            }),
        }
    }
}

fn scalar_case(count: usize) -> (Trial, Vec<Vec<u32>>) {
    let mut random = Random::new(count as u64);
    let (input, actions): (Vec<u32>, _) =
        ((0..256).map(|_| random.bits() as u32).collect(), actions(&mut random, count, 3));
    let expected = (0..ITEMS).map(|item| {
        let mut variables: Vec<u32> = input[..count].iter().map(|word| word.wrapping_mul(2 * item + 1)).collect();
        perform(&actions, &mut variables);
        [&input[16..32], &variables].concat()
    });
    let expected = expected.collect();
    let body = move |b: &Builder, input: u32, output: u32| {
        // These live longer than the variables, so the read at the end has four spilled operands.
        let [record, offset, bytes, to] = [0, 64, 64, output].map(|value| b.variable(value));
        let variable = |index: u32| b.variable(b.load(input + 4 * index) * (b.item() * 2u32 + 1u32));
        let variables: Vec<Scalar> = (0..count as u32).map(variable).collect();
        record_actions(b, &actions, &variables);
        (16..).zip(variables).for_each(|(index, variable)| b.store(output + 4 * index, variable));
        b.read(X, record, offset, bytes, to);
        b.wait();
    };
    (Trial { input, output_words: 16 + count, body: Box::new(body) }, expected)
}

#[test]
fn scalars_spill_in_nested_loops() {
    assert_give([4, 8, 11, 14, 19, 40, 90].map(scalar_case));
}

type Lanes = [f32; 32];

/// Replaces some of the live vectors. They all stay between -1 and 1.
#[derive(Clone, Copy)]
enum Change {
    MulAdd([usize; 4]),
    Rotate([usize; 2]),
    /// Only the last `kept` results are used.
    Transpose {
        which: [usize; 4],
        kept: usize,
    },
}

impl Change {
    fn random(random: &mut Random, live: usize) -> Change {
        let which @ [to, from, _, _] = from_fn(|_| random.below(live));
        match random.below(4) {
            0 => Change::Rotate([to, from]),
            1 => Change::Transpose { which, kept: 1 + random.below(4) },
            _ => Change::MulAdd(which),
        }
    }

    fn record<'b>(self, builder: &'b Builder, v: &mut [Vector<'b>]) {
        match self {
            Change::MulAdd([to, a, b, c]) => v[to] = v[a].mul_add(v[b], v[c]) * 0.5,
            Change::Rotate([to, from]) => v[to] = v[from].rotate(),
            Change::Transpose { which, kept } => {
                let results = builder.transpose(which.map(|index| v[index]));
                (4 - kept..4).for_each(|row| v[which[row]] = results[row]);
            }
        }
    }

    fn perform(self, v: &mut [Lanes]) {
        match self {
            Change::MulAdd([to, a, b, c]) => v[to] = from_fn(|lane| (v[a][lane] * v[b][lane] + v[c][lane]) * 0.5),
            Change::Rotate([to, from]) => v[to] = from_fn(|lane| v[from][lane / 8 * 8 + (lane + 7) % 8]),
            Change::Transpose { which, kept } => {
                let from = which.map(|index| v[index]);
                (4 - kept..4).for_each(|row| v[which[row]] = from_fn(|lane| from[lane / 8][8 * row + lane % 8]));
            }
        }
    }
}

fn vectors_of(words: &[u32]) -> Vec<Lanes> {
    let vector = |index: usize| from_fn(|lane| f32::from_bits(words[index / 2 * 64 + 2 * lane + index % 2]));
    (0..words.len() / 32).map(vector).collect()
}

fn words_of(vectors: &[Lanes]) -> Vec<u32> {
    (0..32 * vectors.len()).map(|word| vectors[word / 64 * 2 + word % 2][word % 64 / 2].to_bits()).collect()
}

/// Vectors enter and leave a program in runs of this many.
const RUN: usize = 8;

/// Half of each of `count` vectors at an address, as temporaries. Also returns a function that writes vectors out.
fn halves_of<'b>(b: &'b Builder, address: u32, count: usize) -> (Vec<Vector<'b>>, impl Fn(&[Vector<'b>], u32)) {
    let (cells, mut vectors) = (b.cells(RUN), Vec::new());
    for first in (0..count as u32).step_by(RUN) {
        cells.fetch(address + 128 * first);
        vectors.extend(cells.iter().map(|cell| cell * 0.5));
    }
    let save = move |vectors: &[Vector<'b>], address: u32| {
        for (index, run) in (0..).zip(vectors.chunks(RUN)) {
            cells.iter().zip(run).for_each(|(cell, &vector)| cell.set(vector));
            cells.flush(address + index * cells.bytes() as u32);
        }
    };
    (vectors, save)
}

/// The program leaves `free` cells unreserved. With `loops`, every vector also lives across a loop.
fn vector_case((live, free, loops): (usize, usize, bool)) -> (Trial, Vec<Vec<u32>>) {
    let mut random = Random::new((live + free) as u64);
    let input: Vec<u32> = (0..32 * live).map(|_| random.between(-2.0, 2.0).to_bits()).collect();
    let [before, inside]: [[Change; 40]; 2] = from_fn(|_| from_fn(|_| Change::random(&mut random, live)));
    let expected = (0..ITEMS).map(|item| {
        let mut vectors: Vec<Lanes> = vectors_of(&input).iter().map(|vector| vector.map(|x| x * 0.5)).collect();
        let mut sums = [[1.0; 32], [2.0; 32]];
        before.iter().for_each(|change| change.perform(&mut vectors));
        for _ in 0..if loops { item } else { 1 } {
            let mut own = vectors.clone();
            inside.iter().for_each(|change| change.perform(&mut own));
            for (index, vector) in own.iter().enumerate().take(40) {
                sums[index % 2] = from_fn(|lane| sums[index % 2][lane] + vector[lane]);
            }
        }
        words_of(&[&sums[..], &vectors].concat())
    });
    let expected = expected.collect();
    let body = move |b: &Builder, input: u32, output: u32| {
        // The sums are in the cells that a spill to memory borrows.
        let sums = b.cells(usize::from(CELLS) - RUN - free).part(0, 2);
        sums.iter().zip([1.0, 2.0]).for_each(|(sum, start)| sum.set(start));
        let (mut vectors, save) = halves_of(b, input, live);
        before.iter().for_each(|change| change.record(b, &mut vectors));
        let round = |_| {
            let mut own = vectors.clone();
            inside.iter().for_each(|change| change.record(b, &mut own));
            own.iter().zip(sums.iter().cycle()).take(40).for_each(|(&vector, sum)| sum.set(sum + vector));
        };
        if loops {
            b.each(b.item(), round)
        } else {
            b.each(1u32, round)
        }
        save(&vectors, output + 256);
        sums.flush(output);
    };
    (Trial { input, output_words: 32 * (2 + live), body: Box::new(body) }, expected)
}

#[test]
fn temporaries_spill_to_free_cells_and_then_to_memory() {
    let cases = [(8, 0), (16, 0), (24, 0), (32, 2), (48, 200), (200, 100), (600, 226)];
    assert_give(cases.map(|(live, free)| vector_case((live, free, false))));
}

#[test]
fn temporaries_live_across_branches() {
    assert_give([(8, 0), (8, 100), (40, 20), (160, 200)].map(|(live, free)| vector_case((live, free, true))));
}

/// The copy at the top of the loop must not be merged into the op before the loop.
#[test]
fn a_loop_may_start_by_copying_a_temporary() {
    let body = |b: &Builder, _: u32, output: u32| {
        let (cells, rounds) = (b.cells(2), b.variable(3u32));
        cells.at(1).set(1.0);
        let two = cells.at(1) + 1.0;
        b.repeat(|| {
            cells.at(0).set(two);
            cells.at(0).set(cells.at(0) + cells.at(1));
            rounds.increase(-1);
            rounds.differs(0u32)
        });
        cells.flush(output);
    };
    let expected = vec![words_of(&[[3.0; 32], [1.0; 32]]); ITEMS as usize];
    assert_give([(Trial { input: vec![0], output_words: 64, body: Box::new(body) }, expected)]);
}

/// Functions that run side by side keep the most values of their own, and add constants to the program's.
#[test]
fn functions_have_room_beside_spills_and_a_full_pool_of_constants() {
    const LIVE: usize = 64;
    let mut random = Random::new(1);
    let input: Vec<u32> = (0..32 * LIVE).map(|_| random.between(-20.0, 20.0).to_bits()).collect();
    let trial = |free: usize| {
        let body = move |b: &Builder, input: u32, output: u32| {
            b.cells(usize::from(CELLS) - RUN - free);
            let (vectors, save) = halves_of(b, input, LIVE);
            (1..256u32).for_each(|word| _ = b.constant(word));
            save(&vectors.into_iter().map(Vector::exp).collect::<Vec<_>>(), output);
        };
        Trial { input: input.clone(), output_words: input.len(), body: Box::new(body) }
    };
    for output in run([0, 100].map(trial)).concat() {
        for (&found, &x) in output.iter().zip(&input) {
            let exact = (f64::from(f32::from_bits(x)) / 2.0).exp();
            // `exp` is within 4 ulp, as the kernels' tests show.
            assert!((f64::from(f32::from_bits(found)) / exact - 1.0).abs() <= 4.0 * f64::from(f32::EPSILON));
        }
    }
}
