//! A typed assembler for RV32 and Tensix instructions.

use bumpalo::Bump;
use bumpalo::collections::Vec as BumpVec;

use crate::rv32::{self, Condition, Reg};
use crate::tensix::Tensix;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Label(usize);

#[derive(Clone, Copy)]
enum Item {
    Word(u32),
    /// A `far` one is the opposite branch over a jump.
    Branch {
        condition: Condition,
        a: Reg,
        b: Reg,
        target: Label,
        far: bool,
    },
    Jump {
        link: Reg,
        target: Label,
    },
}

/// The instructions of one routine. They refer to each other by distance, so the routine can go anywhere.
pub struct Asm<'a> {
    items: BumpVec<'a, Item>,
    /// The item that each label stands before.
    labels: BumpVec<'a, Option<usize>>,
}

/// The words of a program that needs no arena of its own.
pub fn assemble(body: impl FnOnce(&mut Asm)) -> Vec<u32> {
    let arena = Bump::new();
    let mut asm = Asm::new(&arena);
    body(&mut asm);
    asm.finish()
}

impl<'a> Asm<'a> {
    pub fn new(arena: &'a Bump) -> Asm<'a> {
        Asm { items: BumpVec::new_in(arena), labels: BumpVec::new_in(arena) }
    }

    pub fn word(&mut self, word: u32) {
        self.items.push(Item::Word(word));
    }

    pub fn label(&mut self) -> Label {
        self.labels.push(None);
        Label(self.labels.len() - 1)
    }

    pub fn place(&mut self, label: Label) {
        self.labels[label.0] = Some(self.items.len());
    }

    pub fn here(&mut self) -> Label {
        let label = self.label();
        self.place(label);
        label
    }

    pub fn branch(&mut self, condition: Condition, a: Reg, b: Reg, target: Label) {
        self.items.push(Item::Branch { condition, a, b, target, far: false });
    }

    /// Leaves the address after the jump in `link`.
    pub fn jump_and_link(&mut self, link: Reg, target: Label) {
        self.items.push(Item::Jump { link, target });
    }

    pub fn jump(&mut self, target: Label) {
        self.jump_and_link(Reg::ZERO, target);
    }

    pub fn call(&mut self, target: Label) {
        self.jump_and_link(Reg::RETURN, target);
    }

    /// Assembles `body` to run only if the condition holds.
    pub fn when(&mut self, condition: Condition, a: Reg, b: Reg, body: impl FnOnce(&mut Self)) {
        let after = self.label();
        self.branch(condition.opposite(), a, b, after);
        body(self);
        self.place(after);
    }

    /// A TRISC hands a word that is rotated left by two to its Tensix thread.
    pub fn tensix(&mut self, instruction: Tensix) {
        self.word(instruction.word().rotate_left(2));
    }

    pub fn finish(mut self) -> Vec<u32> {
        let addresses = self.settle_branches();
        let mut words = Vec::with_capacity(self.items.len());
        for item in &self.items {
            let distance = |target: Label, words: &Vec<u32>| addresses[target.0] - 4 * words.len() as i32;
            match *item {
                Item::Word(word) => words.push(word),
                Item::Jump { link, target } => words.push(rv32::jump(link, distance(target, &words))),
                Item::Branch { condition, a, b, target, far: false } => {
                    words.push(rv32::branch(condition, a, b, distance(target, &words)));
                }
                Item::Branch { condition, a, b, target, far: true } => {
                    words.push(rv32::branch(condition.opposite(), a, b, 8));
                    words.push(rv32::jump(Reg::ZERO, distance(target, &words)));
                }
            }
        }
        words
    }

    /// Lengthens branches until all reach their targets, and returns each label's address.
    fn settle_branches(&mut self) -> Vec<i32> {
        loop {
            let mut starts = vec![0];
            for item in &self.items {
                let bytes = if matches!(item, Item::Branch { far: true, .. }) { 8 } else { 4 };
                starts.push(starts[starts.len() - 1] + bytes);
            }
            let addresses: Vec<i32> = self.labels.iter().map(|item| starts[item.expect("a placed label")]).collect();
            let mut settled = true;
            for (item, start) in self.items.iter_mut().zip(starts) {
                if let Item::Branch { target, far: far @ false, .. } = item
                    && !(-4096..4096).contains(&(addresses[target.0] - start))
                {
                    (*far, settled) = (true, false);
                }
            }
            if settled {
                return addresses;
            }
        }
    }
}
