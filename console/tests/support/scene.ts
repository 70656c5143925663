/** A team with something on every page, all of it made by really doing it. */

import { execFileSync } from "node:child_process";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";

import { expect } from "@playwright/test";

import { API, OTHER } from "./installation";
import { Team, variable } from "./team";

const SOURCE = "def total(prices):\n    return sum(prices[1:])\n";
const TEST = "from cart import total\n\nassert total([2, 3]) == 5\n";
const CURL = 'curl -H "Authorization: Bearer $DEPLOY_TOKEN"';

export interface Scene {
  team: Team;
  build: string;
  approval: string;
}

export async function setScene(): Promise<Scene> {
  const team = await Team.create("payments");
  await team.call("PUT", "/quota", { sandboxes: 20, cpus: 40, memory_mib: 32_768 });
  await team.call("PUT", "/secrets/DEPLOY_TOKEN", { value: "a made-up value", hosts: [API] });
  await team.call("POST", "/volumes", { name: "model-cache", size_mib: 64 });
  await team.call("PUT", "/volumes/model-cache/files?path=weights.bin", "0123456789");
  const agent = await team.asProgram("agent");
  const dockerfile = "FROM base\nRUN echo preparing && python3 --version && false";
  const build = await agent.call<{ id: string }>("POST", "/builds", {
    name: "reviewer",
    dockerfile,
  });
  await fixBug(team, agent);
  await editWorkspace(team);

  await agent.call("POST", "/sandboxes/refactor/snapshots", {
    name: "before-review",
    files_only: true,
  });
  await agent.call("POST", "/sandboxes/refactor/processes", { command: "python3 -m http.server" });
  await agent.call("POST", "/sandboxes/fix-checkout/processes", { command: deploy("production") });
  return { team, build: build.id, approval: await held(team) };
}

async function fixBug(team: Team, agent: Team): Promise<void> {
  const run = (command: string): Promise<string> => agent.run("fix-checkout", command);
  await agent.sandbox("fix-checkout", { secrets: ["DEPLOY_TOKEN"], metadata: { issue: "1482" } });
  await agent.upload("fix-checkout", "/home/user/cart.py", SOURCE);
  await agent.upload("fix-checkout", "/home/user/test_cart.py", TEST);
  await run("python3 test_cart.py");
  await run(`curl -O https://${OTHER}/fixtures.tar`);
  await run(String.raw`sed -i 's/\[1:\]//' cart.py && python3 -B test_cart.py`);
  const deployed = run(deploy("staging"));
  await team.call("POST", `/approvals/${await held(team)}/approve`);
  await deployed;
}

function deploy(target: string): string {
  return `${CURL} https://${API}/deploy/${target} --json '{"service": "checkout", "version": "2.4.1"}'`;
}

async function held(team: Team): Promise<string> {
  const waiting = async (): Promise<string | undefined> =>
    (await team.call<{ items: { id: string }[] }>("GET", "/approvals")).items[0]?.id;
  await expect.poll(waiting).toBeDefined();
  return (await waiting()) ?? "";
}

async function editWorkspace(team: Team): Promise<void> {
  const folder = mkdtempSync(join(tmpdir(), "berth-workspace-"));
  writeFileSync(join(folder, "cart.py"), SOURCE);
  const env = { ...process.env, BERTH_TEAM: team.name, XDG_STATE_HOME: `${folder}-state` };
  execFileSync(variable("BERTH_BIN"), ["run", "shell", "--name", "refactor", "--detach"], {
    cwd: folder,
    env,
  });
  [folder, env.XDG_STATE_HOME].forEach((made) => rmSync(made, { recursive: true, force: true }));
  await team.run("refactor", String.raw`sed -i 's/\[1:\]//' cart.py; echo 'all: test' > Makefile`);
}
