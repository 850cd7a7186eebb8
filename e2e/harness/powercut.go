package harness

import "github.com/vkubelet/vkubelet/e2e/expect"

// CutPower kills the agent, its keeper and its pods, and clears what a reboot would: see
// [agent.Agent.CutPower]. Launch or Start is the next boot; after Proxy.Cut, an offline one.
func (n *Node) CutPower() {
	n.T.Helper()
	n.Kill()
	expect.NoError(n.T, n.Agent.CutPower(expect.Patience))
}
