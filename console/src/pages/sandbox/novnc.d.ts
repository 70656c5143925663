/** What we use of noVNC, which comes without types. */
declare module "@novnc/novnc" {
  export default class RFB extends EventTarget {
    constructor(target: HTMLElement, url: string, options: { credentials: { password: string } });
    viewOnly: boolean;
    scaleViewport: boolean;
    background: string;
    focus(options?: FocusOptions): void;
    disconnect(): void;
  }
}
