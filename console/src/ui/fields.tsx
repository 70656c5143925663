/** The parts of a form, and reading what was put in them. */

import { type ComponentProps, type ReactNode, useId } from "react";

export class Values {
  private readonly data: FormData;

  constructor(form: HTMLFormElement) {
    this.data = new FormData(form);
  }

  /** Exactly as it was typed. */
  raw(name: string): string {
    return this.all(name)[0] ?? "";
  }

  text(name: string): string {
    return this.raw(name).trim();
  }

  optional(name: string): string | undefined {
    return this.text(name) || undefined;
  }

  number(name: string): number | undefined {
    return this.text(name) ? Number(this.text(name)) : undefined;
  }

  words(name: string): string[] {
    return this.text(name)
      .split(/[\s,]+/)
      .filter(Boolean);
  }

  /** The boxes of this name that are ticked. */
  all(name: string): string[] {
    return this.data.getAll(name).filter((value) => typeof value === "string");
  }

  ticked(name: string): boolean {
    return this.data.has(name);
  }
}

interface Labelled {
  label: string;
  hint?: string;
}

function Frame(props: Labelled & { control: (ids: object) => ReactNode }): ReactNode {
  const id = useId();
  const hintId = props.hint && `${id}-hint`;
  return (
    <div className="field">
      <label htmlFor={id}>{props.label}</label>
      {props.control({ id, "aria-describedby": hintId })}
      {props.hint && <small id={hintId}>{props.hint}</small>}
    </div>
  );
}

const LITERAL = { autoComplete: "off", autoCapitalize: "none", spellCheck: false };

export function Field({ label, hint, ...input }: Labelled & ComponentProps<"input">): ReactNode {
  return (
    <Frame
      label={label}
      hint={hint}
      control={(ids) => <input {...LITERAL} {...ids} {...input} />}
    />
  );
}

export function Lines({ label, hint, ...area }: Labelled & ComponentProps<"textarea">): ReactNode {
  return (
    <Frame
      label={label}
      hint={hint}
      control={(ids) => <textarea {...LITERAL} {...ids} {...area} />}
    />
  );
}

/** Each option is a word, or a value and its label. */
type ChoiceProps = Labelled & ComponentProps<"select"> & { options: (string | [string, string])[] };

export function Choice({ label, hint, options, ...select }: ChoiceProps): ReactNode {
  const pairs = options.map((option) => (typeof option === "string" ? [option, option] : option));
  return (
    <Frame
      label={label}
      hint={hint}
      control={(ids) => (
        <select {...ids} {...select}>
          {pairs.map(([value, text]) => (
            <option key={value} value={value}>
              {text}
            </option>
          ))}
        </select>
      )}
    />
  );
}

export function Tick({ label, ...input }: Labelled & ComponentProps<"input">): ReactNode {
  return (
    <label className="tick">
      <input type="checkbox" {...input} />
      {label}
    </label>
  );
}

export function Ticks(
  props: Labelled & { name: string; options: string[]; ticked?: boolean },
): ReactNode {
  return (
    <fieldset className="field">
      <legend>{props.label}</legend>
      <div className="row">
        {props.options.map((option) => (
          <Tick
            key={option}
            name={props.name}
            value={option}
            label={option}
            defaultChecked={props.ticked}
          />
        ))}
      </div>
      {props.hint && <small>{props.hint}</small>}
    </fieldset>
  );
}
