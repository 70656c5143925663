import { Trash2 } from "lucide-react";
import { type ReactNode, useState } from "react";

import { useAction } from "@/api/queries";

import { Button, type ButtonProps } from "./ActionButton";
import { Dialog, ShownOnce } from "./Dialog";
import { Values } from "./fields";
import { Failure } from "./states";

interface FormProps {
  title: string;
  submit: string;
  destroys?: boolean;
  act: (values: Values) => Promise<unknown>;
  children: ReactNode;
}

/** What an action gives back to have a credential shown. */
export class Credential {
  constructor(
    readonly text: string,
    readonly advice: string,
  ) {}
}

/** Opens a form, or a question, in a dialog. A refusal is shown there and nothing typed is lost. */
export function FormButton(props: ButtonProps & FormProps): ReactNode {
  const [open, setOpen] = useState(false);
  return (
    <>
      <Button {...props} onClick={() => setOpen(true)} />
      {open && <FormDialog {...props} onClose={() => setOpen(false)} />}
    </>
  );
}

export function FormDialog(props: FormProps & { onClose: () => void }): ReactNode {
  const { title, submit, destroys, act, children, onClose } = props;
  const action = useAction(async (values: Values) => {
    const outcome = await act(values);
    if (!(outcome instanceof Credential)) {
      onClose();
    }
    return outcome;
  });
  if (action.data instanceof Credential) {
    return (
      <ShownOnce title={title} text={action.data.text} onClose={onClose}>
        {action.data.advice}
      </ShownOnce>
    );
  }
  return (
    <Dialog title={title} onClose={onClose}>
      <form
        className="stack"
        onSubmit={(event) => {
          event.preventDefault();
          action.mutate(new Values(event.currentTarget));
        }}
      >
        {children}
        {action.error && <Failure error={action.error} />}
        <div className="row end">
          <button type="button" onClick={onClose}>
            Cancel
          </button>
          <button className={destroys ? "primary danger" : "primary"} disabled={action.isPending}>
            {submit}
          </button>
        </div>
      </form>
    </Dialog>
  );
}

interface RemoveProps {
  name: string;
  verb?: string;
  act: FormProps["act"];
  /** What will be lost. */
  children: ReactNode;
}

export function RemoveButton({ name, verb = "Remove", act, children }: RemoveProps): ReactNode {
  const label = `${verb} ${name}`;
  return (
    <FormButton
      look="icon"
      Icon={Trash2}
      label={label}
      title={`${label}?`}
      submit={verb}
      destroys
      act={act}
    >
      <div className="stack muted">{children}</div>
    </FormButton>
  );
}
