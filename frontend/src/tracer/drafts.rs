//! The two ends of a draft (MTP) block.

use vttc_ir::{Graph, Op};

use super::{EMBEDDING, Plane, Tracer};

impl<'a> Tracer<'a> {
    /// What enters a draft block: each token's embedding, joined with the hidden values of the position before. From here
    /// on, names are those of that block.
    pub fn enter_draft_block(&'a self, block: usize, [vocabulary, width]: [usize; 2], epsilon: f32) -> Plane<'a> {
        self.block.set(Some(block));
        let token = self.add(Op::Token, "token".into(), &[]);
        let table = self.dequantised(self.own_or("nextn.embed_tokens", EMBEDDING), "token_embd", vocabulary, width);
        let [embedded, previous] = [
            self.add(Op::Gather, self.scoped("token_embd"), &[token, table]),
            self.add(Op::Input { width }, Graph::PREVIOUS.into(), &[]),
        ]
        .map(|id| Plane { tracer: self, id, width, stem: "nextn" });
        let hidden = previous.rms_norm("nextn.hnorm", epsilon);
        let joined = embedded.rms_norm("nextn.enorm", epsilon).then_suffixed(Op::Concat, "joined", &[hidden.id]);
        Plane { width: 2 * width, ..joined }.linear("nextn.eh_proj", width)
    }

    /// The block's tensor of this name if it has one, and else the model's.
    fn own_or(&self, name: &str, shared: &str) -> String {
        Some(self.scoped(&format!("{name}.weight"))).filter(|own| self.has(own)).unwrap_or_else(|| shared.into())
    }
}

impl<'a> Plane<'a> {
    pub fn draft_logits(self, vocabulary: usize, epsilon: f32) -> Plane<'a> {
        let (tracer, name) = (self.tracer, "nextn.shared_head_norm");
        let norm = tracer.weight(tracer.own_or(name, "output_norm.weight"), 1, self.width);
        let head = if tracer.has("output.weight") { "output.weight" } else { EMBEDDING };
        let normed = self.then(Op::RmsNorm { epsilon }, name, &[norm]);
        let head = tracer.own_or("nextn.shared_head_head", head);
        // Any bias of the head is the model's.
        tracer.block.set(None);
        normed.project(head, "output", vocabulary)
    }
}
