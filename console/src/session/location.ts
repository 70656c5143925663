/** E2B's routes have paths such as `/sandboxes`, so ours are under this one. */
export const BASE = "/console";

/** Reads a sign-in link's code, and takes it out of the address bar and the history. */
export function takeSignInCode(): string | null {
  const { pathname, hash } = window.location;
  const isLink = pathname.endsWith("/sign-in");
  if (isLink || !pathname.startsWith(BASE)) {
    window.history.replaceState(null, "", `${BASE}/`);
  }
  return isLink && hash.length > 1 ? hash.slice(1) : null;
}
