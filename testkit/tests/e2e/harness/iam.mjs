// Prints the accesses on standard input that its policy does not allow. The argument is where iam-simulate is installed.
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";

const { runSimulation } = createRequire(`${process.argv[2]}/`)("@cloud-copilot/iam-simulate");
const { policy, account, accesses } = JSON.parse(readFileSync(0, "utf8"));
for (const { action, resource, context } of accesses) {
  const request = {
    principal: `arn:aws:iam::${account}:role/controller`,
    action,
    resource: { resource, accountId: account },
    contextVariables: { ...context, "aws:PrincipalAccount": account },
  };
  const policies = { identityPolicies: [{ name: "solopod", policy }], serviceControlPolicies: [], resourceControlPolicies: [] };
  const result = await runSimulation({ ...policies, request }, {});
  if (result.overallResult !== "Allowed") {
    console.log(action, resource, JSON.stringify(context), JSON.stringify(result.errors ?? result.overallResult));
  }
}
