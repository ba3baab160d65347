//! The types of a mixture's ops.

use super::{Checked, WRONG_OPERANDS, elementwise, positive, product, same_plane, size, sliced, vector};
use crate::Type::{self, Chosen, Matrix, Plane, Route};
use crate::{ExpertOp, Routing};

/// An f32 holds each index.
const MAX_EXPERTS: usize = 1 << 24;

pub(super) fn result_type(op: &ExpertOp, operands: &[Type]) -> Checked<Type> {
    match (op, operands) {
        (ExpertOp::Route(routing), &[Plane { width }, ref vectors @ ..]) => route(routing, width, vectors),
        (ExpertOp::Dispatch { expression, quantise }, &[ref values @ .., Route { chosen, .. }]) => {
            let parts = match values {
                [Plane { .. }] => values.to_vec(),
                _ => values.iter().map(|&value| part(value, chosen)).collect::<Checked<_>>()?,
            };
            Ok(Chosen { chosen, width: elementwise(expression, &parts)?, precision: *quantise })
        }
        (ExpertOp::Product, &[x, Matrix { encoding, rows, columns }, Route { experts, chosen }, ref biases @ ..]) => {
            require!(experts > 0 && rows.is_multiple_of(experts), "{rows} rows are not {experts} equal matrices");
            require!(biases.len() <= 1, "{WRONG_OPERANDS}");
            biases.iter().try_for_each(|&found| vector(found, rows))?;
            let result = product(part(x, chosen)?, Matrix { encoding, rows: rows / experts, columns }, &[])?;
            Ok(Chosen { chosen, width: result.width(), precision: None })
        }
        (ExpertOp::Combine, &[x, Route { chosen, .. }, ref planes @ ..]) if planes.len() <= 3 => {
            let (part, has_gate) = (part(x, chosen)?, planes.len() >= 2);
            for (index, &plane) in planes.iter().enumerate() {
                same_plane(plane, if has_gate && index == 1 { 1 } else { part.width() })?;
            }
            same_plane(part, part.width())
        }
        (&ExpertOp::RouteToAll { experts }, []) => route(&Routing::softmax(experts), experts, &[]),
        (&ExpertOp::Deal { slice, quantise }, &[Plane { width }, Route { chosen, .. }]) => {
            require!(
                sliced(slice, width)? / slice.length == chosen,
                "x should have a run for each of {chosen} experts"
            );
            Ok(Chosen { chosen, width: slice.length, precision: quantise })
        }
        (ExpertOp::Join, &[x, Route { chosen, .. }]) => {
            let part = part(x, chosen)?;
            same_plane(part, part.width()).map(|_| Plane { width: x.width() })
        }
        _ => Err(WRONG_OPERANDS.into()),
    }
}

fn route(routing: &Routing, experts: usize, vectors: &[Type]) -> Checked<Type> {
    let Routing { chosen, biased, scale, scaled, .. } = *routing;
    size("chosen", chosen)?;
    positive("the scale", scale)?;
    require!(chosen <= experts && experts <= MAX_EXPERTS, "{chosen} of {experts} experts cannot be chosen");
    require!(vectors.len() == usize::from(biased) + usize::from(scaled), "{WRONG_OPERANDS}");
    vectors.iter().try_for_each(|&found| vector(found, experts))?;
    Ok(Route { experts, chosen })
}

/// What one expert has of a value.
fn part(found: Type, wanted: usize) -> Checked<Type> {
    let fits = matches!(found, Chosen { chosen, .. } if chosen == wanted);
    require!(fits, "{found} should have values for each of {wanted} experts");
    Ok(found.of_one_expert())
}
