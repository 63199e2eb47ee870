#!/usr/bin/env bash
# Plays one episode in each of four CartPoles with curl and jq, and prints "env return" for each.
#
#   envloom serve &
#   examples/clients/play.sh http://127.0.0.1:8300
set -euo pipefail
url=${1:-http://127.0.0.1:8300}

call() { # METHOD PATH [JSON]
  local reply
  if ! reply=$(curl --silent --show-error --fail-with-body --request "$1" "$url$2" \
    --header 'Content-Type: application/json' ${3:+--data "$3"} \
    ${ENVLOOM_TOKEN:+--header "Authorization: Bearer $ENVLOOM_TOKEN"}); then
    echo "$reply" >&2
    return 1
  fi
  echo "$reply"
}

spec='{"id": "CartPole-v1", "num_envs": 4, "seed": 0, "autoreset": false}'
batch=/v1/envs/$(call POST /v1/envs "$spec" | jq --raw-output .name)
trap 'call DELETE "$batch" > /dev/null' EXIT

# First line: for each env that plays on, push toward the side to which its pole leans.
# Then a line for each episode that has ended.
read_step='([range(.done | length) as $i | select(.done[$i] | not)
             | if .obs[$i][2] > 0 then 1 else 0 end] | tojson),
           (range(.done | length) as $i | select(.done[$i])
             | "\(.env_id[$i]) \(.episode_return[$i])")'
fields=fields=env_id,obs,done,episode_return

step=$(call POST "$batch/reset?$fields")
for ((seq = 1; ; seq++)); do
  lines=$(jq --raw-output "$read_step" <<< "$step")
  tail -n +2 <<< "$lines"
  actions=${lines%%$'\n'*}
  [[ $actions == '[]' ]] && break
  step=$(call POST "$batch/step?$fields" "{\"actions\": $actions, \"seq\": $seq}")
done
