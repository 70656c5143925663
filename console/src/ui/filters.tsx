/** Filters. Each lives in the URL, so that every view can be linked to. */

import { Search } from "lucide-react";
import { type ReactNode, useEffect, useRef } from "react";
import { useSearchParams } from "react-router";

const TYPING_MS = 200;

export function useParameter(name: string): [string, (value: string) => void] {
  const [parameters, setParameters] = useSearchParams();
  const set = (value: string): void => {
    // Not `parameters`, which may be from before another filter changed.
    const next = new URLSearchParams(window.location.search);
    if (value) {
      next.set(name, value);
    } else {
      next.delete(name);
    }
    setParameters(next, { replace: true });
  };
  return [parameters.get(name) ?? "", set];
}

/** The key `/` leads here. */
export function SearchBox({ label }: { label: string }): ReactNode {
  const [search, setSearch] = useParameter("search");
  const input = useRef<HTMLInputElement>(null);
  const typing = useRef<number>(undefined);
  useEffect(() => {
    const focus = (event: KeyboardEvent): void => {
      if (event.key === "/" && !document.activeElement?.closest("input, textarea, dialog")) {
        event.preventDefault();
        input.current?.focus();
      }
    };
    document.addEventListener("keydown", focus);
    return () => {
      document.removeEventListener("keydown", focus);
      clearTimeout(typing.current);
    };
  }, []);
  useEffect(() => {
    if (input.current && input.current !== document.activeElement) {
      input.current.value = search;
    }
  }, [search]);
  return (
    <div className="search">
      <Search />
      <input
        ref={input}
        type="search"
        aria-label={label}
        placeholder={label}
        onChange={({ target }) => {
          clearTimeout(typing.current);
          typing.current = window.setTimeout(() => setSearch(target.value.trim()), TYPING_MS);
        }}
      />
      <kbd>/</kbd>
    </div>
  );
}

interface SegmentsProps {
  parameter: string;
  label: string;
  /** Values with their labels. The empty value is the default. */
  options: [string, string][];
}

export function Segments({ parameter, label, options }: SegmentsProps): ReactNode {
  const [chosen, choose] = useParameter(parameter);
  return (
    <div className="segments" role="group" aria-label={label}>
      {options.map(([value, text]) => (
        <button key={value} aria-pressed={value === chosen} onClick={() => choose(value)}>
          {text}
        </button>
      ))}
    </div>
  );
}
