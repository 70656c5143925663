/** A team for one test, driven through the REST API as the operator. */

import { randomUUID } from "node:crypto";

import type { Page } from "@playwright/test";

import { API } from "./installation";

export const POLICY = `[egress]
default = ["@registries", "${API}"]
open_all_tls = true

# A person looks at every deployment.
[[egress.rules]]
host = "${API}"
methods = ["POST"]
path = "/deploy/**"
action = "ask"

[[egress.rules]]
host = "${API}"
methods = ["DELETE"]
action = "deny"

[approvals]
timeout_seconds = 3600
`;

export function variable(name: string): string {
  const value = process.env[name];
  if (!value) throw new Error(`the installation did not set ${name}`);
  return value;
}

export class Team {
  constructor(
    readonly name: string,
    private readonly token = variable("BERTH_TOKEN"),
  ) {}

  static async create(name = `team-${randomUUID().slice(0, 8)}`): Promise<Team> {
    await new Team("").call("POST", "/teams", { name });
    const team = new Team(name);
    await team.call("PUT", "/policy", { text: POLICY });
    return team;
  }

  /** A string is sent as it is, and anything else as JSON. */
  async call<T>(method: string, path: string, body?: unknown): Promise<T> {
    const response = await fetch(`${variable("BERTH_URL")}/berth/v1${path}`, {
      method,
      headers: {
        Authorization: `Bearer ${this.token}`,
        ...(this.name && { "Berth-Team": this.name }),
      },
      body: typeof body === "string" ? body : JSON.stringify(body),
    });
    const text = await response.text();
    if (!response.ok) throw new Error(`${method} ${path}: ${text}`);
    return JSON.parse(text || "null") as T;
  }

  /** The same team, as one of its programs. */
  async asProgram(name: string): Promise<Team> {
    const { key } = await this.call<{ key: string }>("POST", "/keys", { name });
    return new Team(this.name, key);
  }

  async sandbox(name: string, more: object = {}): Promise<string> {
    const body = { name, timeout_seconds: 3600, ...more };
    return (await this.call<{ id: string }>("POST", "/sandboxes", body)).id;
  }

  async run(sandbox: string, command: string): Promise<string> {
    const path = `/sandboxes/${sandbox}/exec`;
    return (await this.call<{ stdout: string }>("POST", path, { command })).stdout;
  }

  async upload(sandbox: string, path: string, content: string): Promise<void> {
    await this.call("PUT", `/sandboxes/${sandbox}/files?${new URLSearchParams({ path })}`, content);
  }

  /** As a person who belongs to this team alone. */
  async signIn(page: Page, role: string, person = `${role}@${this.name}.test`): Promise<void> {
    await this.call("PUT", `/people/${person}`, { role });
    const { url } = await this.call<{ url: string }>("POST", "/sign-in-links", { person });
    await page.goto(url);
    await page.getByRole("heading", { name: "Overview" }).waitFor();
  }
}
