/** Numbers, times and hostile text, as people read them. */

const INVISIBLE = /[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu;
const BYTE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];
export const MIB = 1 << 20;

/** Spells out what could hide or reorder text, such as escapes and right-to-left overrides. */
export function visible(text: string, keep = ""): string {
  return text.replace(INVISIBLE, (character) => {
    const code = (character.codePointAt(0) ?? 0).toString(16).toUpperCase().padStart(4, "0");
    return keep.includes(character) ? character : character === "\n" ? "↵" : `‹U+${code}›`;
  });
}

export function number(value: number, maximumFractionDigits = 0): string {
  return value.toLocaleString("en", { maximumFractionDigits });
}

export function plural(count: number, noun: string, nouns = `${noun}s`): string {
  return `${number(count)} ${count === 1 ? noun : nouns}`;
}

export function bytes(count: number): string {
  const power = Math.min(Math.floor(Math.log2(Math.max(count, 1)) / 10), BYTE_UNITS.length - 1);
  const value = count / 1024 ** power;
  return `${number(value, value < 10 ? 1 : 0)} ${BYTE_UNITS[power] ?? ""}`;
}

export function mebibytes(count: number): string {
  return bytes(count * MIB);
}

export function duration(milliseconds: number): string {
  const seconds = milliseconds / 1000;
  if (seconds < 1) return `${number(milliseconds)} ms`;
  if (seconds < 60) return `${number(seconds, seconds < 10 ? 1 : 0)} s`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min`;
  if (seconds < 48 * 3600) return `${number(seconds / 3600, seconds < 10 * 3600 ? 1 : 0)} h`;
  return `${Math.floor(seconds / 86_400)} days`;
}

export function clock(time: number | string): string {
  return new Date(time).toLocaleTimeString("en-GB");
}

export function day(time: number | string, timeZone?: string): string {
  return new Date(time).toLocaleDateString("en-GB", { day: "numeric", month: "short", timeZone });
}

export function moment(time: number | string): string {
  return new Date(time).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "long" });
}

/** Starts with a capital, unless it starts with a host or another name. */
export function sentence(text: string): string {
  return text.replace(/^[a-z](?=[a-z]*[ ,])/, (letter) => letter.toUpperCase());
}

export function shellWord(word: string): string {
  return /^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`;
}

/** Clients wrap every script in a shell, and the script is what people want to read. */
export function commandLine(argv: string[]): string {
  const wrapped = /^(\/usr)?(\/bin\/)?(ba)?sh (-l -c|-lc|-c)$/.test(argv.slice(0, -1).join(" "));
  return wrapped ? (argv.at(-1) ?? "") : argv.map(shellWord).join(" ");
}
