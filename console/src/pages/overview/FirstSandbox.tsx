import type { ReactNode } from "react";

import { Code } from "@/ui/Code";
import { Segments, useParameter } from "@/ui/filters";
import { Card } from "@/ui/Page";

const PYTHON = `# pip install e2b
from e2b import Sandbox

sandbox = Sandbox.create()
print(sandbox.commands.run("uname -a").stdout)`;

const NODE = `// npm install e2b
import { Sandbox } from "e2b";

const sandbox = await Sandbox.create();
console.log((await sandbox.commands.run("uname -a")).stdout);`;

const CLI = `berth create --name first
berth exec first -- uname -a`;

const LANGUAGES: [string, string][] = [
  ["", "Python"],
  ["node", "Node"],
  ["cli", "Command line"],
];

export function FirstSandbox(): ReactNode {
  const [language] = useParameter("language");
  return (
    <Card title="Create a sandbox from code">
      <div className="stack padded narrow">
        <p>On the machine that runs Berth, give a shell its address and a key:</p>
        <Code text={'eval "$(sudo berth env)"'} />
        <p>Then run this. E2B's SDKs work unchanged, and the sandbox shows here as it starts.</p>
        <Segments parameter="language" label="Language" options={LANGUAGES} />
        <Code text={language === "node" ? NODE : language === "cli" ? CLI : PYTHON} />
      </div>
    </Card>
  );
}
