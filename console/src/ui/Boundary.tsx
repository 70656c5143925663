import { Component, type ReactNode } from "react";

import { Failure } from "./states";

interface Props {
  /** A failure is forgotten when this changes. */
  at: string;
  children: ReactNode;
}

/** Keeps a view that fails from taking the whole console with it. */
export class Boundary extends Component<Props, { error?: Error }> {
  state: { error?: Error } = {};

  static getDerivedStateFromError(error: Error): { error: Error } {
    return { error };
  }

  componentDidUpdate(before: Props): void {
    if (before.at !== this.props.at && this.state.error) {
      this.setState({ error: undefined });
    }
  }

  render(): ReactNode {
    const { error } = this.state;
    // After an upgrade the files that this page would load are gone, so only a reload helps.
    return error ? <Failure error={error} retry={() => location.reload()} /> : this.props.children;
  }
}
