/** The generated client, with the session's headers and our errors. */

import createClient from "openapi-fetch";

import type { components, paths } from "./schema";

export const PREFIX = "/berth/v1";

export type Schemas = components["schemas"];
type Routes = { [P in keyof paths as P extends `/berth/v1${infer Rest}` ? Rest : never]: paths[P] };

export class ApiError extends Error {
  constructor(
    readonly status: number,
    readonly code: string,
    message: string,
  ) {
    super(message);
  }
}

export function hasCode(error: unknown, code: string): boolean {
  return error instanceof ApiError && error.code === code;
}

let session: Schemas["Session"] | null = null;

export function actAs(current: Schemas["Session"] | null): void {
  session = current;
}

export const api = createClient<Routes>({ baseUrl: PREFIX });

api.use({
  onRequest({ request, schemaPath }) {
    if (session) {
      request.headers.set("Berth-CSRF", session.csrf_token);
    }
    // Another tab can move the session to another team, and this one must act on what it shows.
    if (session && schemaPath !== "/session") {
      request.headers.set("Berth-Team", session.me.team.name);
    }
  },
  async onResponse({ response }) {
    if (!response.ok) {
      const error = (await response.json().catch(() => ({}))) as Partial<Schemas["Error"]>;
      const message = error.message ?? `the server answered with status ${response.status}`;
      throw new ApiError(response.status, error.code ?? "unavailable", message);
    }
  },
  onError: ({ error }) =>
    error instanceof TypeError ? new Error("the server cannot be reached") : undefined,
});

export type Call<T> = Promise<{ data?: T }>;

/** A call that fails throws, so one that returns has its data. */
export async function answer<T>(call: Call<T>): Promise<T> {
  return (await call).data as T;
}

/** For what the browser fetches itself: downloads and WebSockets. */
export function address(path: string, query: Record<string, string | undefined>): string {
  const given = Object.entries(query).filter((pair): pair is [string, string] => !!pair[1]);
  return `${PREFIX}${path}?${new URLSearchParams(given)}`;
}
