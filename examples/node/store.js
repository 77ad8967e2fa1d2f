// Reads and writes natsoc's stream format in the default layout, as docs/format.md describes it.
import { randomBytes } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { jetstreamManager } from "@nats-io/jetstream";
import { headers, RequestError, TimeoutError } from "@nats-io/transport-node";

const ATTEMPTS = 30;
const STALE = 10071;
const STORED_BEFORE = 10201;
const TRY_LATER = [10008, 10158, 10164, 10176, 10210];

const randomId = () => randomBytes(12).toString("hex");
const pause = (attempt) => sleep(Math.random() * Math.min(2 ** attempt, 1000));
const unanswered = (error) =>
  error instanceof TimeoutError || error instanceof RequestError ||
  error.cause instanceof RequestError;

// encodeURIComponent would escape too many characters, and not the dot.
const escape = (id) =>
  id.replace(/[.*>%]|[^!-~]/gu, (character) =>
    Buffer.from(character).toString("hex").toUpperCase().replace(/../g, "%$&"));

function numberIn(message, name, absent) {
  if (!message.header.has(name)) return absent;
  const text = message.header.get(name);
  if (/^\d{1,18}$/.test(text) && Number(text) > 0) return Number(text);
  throw new Error(`message ${message.seq} has a bad ${name}`);
}

export async function openStore(nc, stream, store, timeout = 5000) {
  const { streams } = await jetstreamManager(nc, { timeout, checkAPI: false });
  const prefixOf = (id) => `${store}.${escape(id)}.`;

  // Asks the leader until the answer is not null, which is the client's form of error 10037.
  async function ask(question) {
    for (let attempt = 1; attempt <= ATTEMPTS; attempt++) {
      try {
        const answer = await question();
        if (answer !== null) return answer;
      } catch (error) {
        if (!unanswered(error) && !TRY_LATER.includes(error.code)) throw error;
      }
      await pause(attempt);
    }
    throw new Error(`cannot read the stream ${stream}`);
  }

  const firstAfter = (seq, filter) =>
    ask(() => streams.getMessage(stream, { seq: seq + 1, next_by_subj: filter }));

  const guardOf = (filter) =>
    ask(async () => {
      const newest = await streams.getMessage(stream, { last_by_subj: filter });
      if (newest) return newest.seq;
      const { state } = await streams.info(stream, { subjects_filter: filter });
      return Object.keys(state.subjects ?? {}).length ? null : 0;
    });

  // One request for each event: simple, and slow for a long history.
  async function load(id) {
    const prefix = prefixOf(id);
    const guard = await guardOf(`${prefix}>`);
    const events = [];
    let [seq, version] = [0, 0];
    while (seq < guard) {
      const message = await firstAfter(seq, `${prefix}>`);
      if (message.header.has("Natsoc-Removed")) throw new Error(`${store} ${id} is removed`);
      const next = numberIn(message, "Natsoc-Version", version + 1);
      if (next > version + 1 || message.seq > guard) {
        throw new Error(`${store} ${id} has lost events after version ${version}`);
      }
      [seq, version] = [message.seq, next];
      events.push({
        type: message.subject.slice(prefix.length),
        data: message.data.length ? message.json() : {},
        revision: numberIn(message, "Natsoc-Revision", 1),
        version,
      });
    }
    return { id, guard, version, events };
  }

  // One attempt at a commit. Gives the server's answer, or null if there was none.
  async function send({ id, guard, version }, events, commit) {
    const prefix = prefixOf(id);
    const batch = events.length > 1 && randomId();
    for (const [index, { type, data }] of events.entries()) {
      const place = index + 1;
      const header = headers();
      header.set("Natsoc-Commit", `${commit} ${place} ${events.length}`);
      header.set("Natsoc-Version", `${version + place}`);
      if (batch) {
        header.set("Nats-Batch-Id", batch);
        header.set("Nats-Batch-Sequence", `${place}`);
      }
      if (place < events.length) {
        nc.publish(prefix + type, JSON.stringify(data), { headers: header });
        continue;
      }
      if (batch) header.set("Nats-Batch-Commit", "1");
      header.set("Nats-Msg-Id", commit);
      header.set("Nats-Expected-Last-Subject-Sequence", `${guard}`);
      header.set("Nats-Expected-Last-Subject-Sequence-Subject", `${prefix}>`);
      return nc.request(prefix + type, JSON.stringify(data), { headers: header, timeout }).then(
        (reply) => reply.json(),
        (error) => (unanswered(error) ? null : Promise.reject(error)),
      );
    }
  }

  // Gives true if the events are stored, and false if another writer came first.
  async function append(history, events) {
    const commit = randomId();
    let maybeStored = false;
    for (let attempt = 1; attempt <= ATTEMPTS; attempt++) {
      const answer = await send(history, events, commit);
      const code = answer?.error?.err_code;
      if (!answer) {
        maybeStored = true;
      } else if (!answer.error || code === STORED_BEFORE) {
        return true;
      } else if (code === STALE) {
        if (!maybeStored) return false;
        const first = await firstAfter(history.guard, `${prefixOf(history.id)}>`);
        return first.header.get("Natsoc-Commit").startsWith(`${commit} `);
      } else if (!TRY_LATER.includes(code)) {
        if (maybeStored) break;
        throw new Error(`the server refused the commit: ${answer.error.description} (${code})`);
      }
      await pause(attempt);
    }
    throw new Error(`the commit ${commit} ${maybeStored ? "may or may not be" : "is not"} stored`);
  }

  // Stores what `decide` makes of the history, and gives the version after that.
  async function execute(id, decide) {
    for (let attempt = 1; attempt <= ATTEMPTS; attempt++) {
      const history = await load(id);
      const events = await decide(history.events);
      if (!events.length || (await append(history, events))) return history.version + events.length;
      await pause(attempt);
    }
    throw new Error(`other writers came first to ${store} ${id} ${ATTEMPTS} times`);
  }

  return { load, execute };
}
