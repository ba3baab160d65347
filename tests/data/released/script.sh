#!/bin/sh
# A user's script for commit 91624c3, with `vttc` on its path and `model.gguf` in its folder. Never change it.
set -eu

vttc compile model.gguf -o model.plan --target p100 --ctx 1k --batch 2 --cores 2 --kv q8_0 --precision exact
vttc report model.plan --html page.html > /dev/null
test -s page.html
vttc report model.plan --json | grep -q '"fits":true'
for pass in trace fuse plane-types schedule memory code; do
    vttc dump model.plan --after $pass | grep -q .
done

printf 'Once\nthe sky\n' > prompts
sample() {
    vttc run model.plan --prompts prompts -n 4 --ignore-eos --threads 1 \
        --temperature 0.8 --top-k 20 --top-p 0.9 --min-p 0.01 --repetition-penalty 1.1 --seed 7 "$@"
}
test "$(sample)" = "$(sample --eager --device host:portable)"
sample --json --top-logprobs 2 > run.json
grep -q '"finish":"length"' run.json
vttc run model.plan --ids 1,2,3 -n 2 --json > greedy.json
vttc check model.plan --against greedy.json --band 500 > /dev/null
echo hi | vttc chat model.plan --system Brief. -n 2 --stats 2>&1 | grep -aq 'tokens in'
vttc devices | grep -q host

status() {
    "$@" > /dev/null 2>&1 && echo 0 || echo $?
}
test "$(status vttc run missing.plan -p a) $(status vttc run model.plan)" = '1 2'
echo done
