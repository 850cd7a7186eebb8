package harness

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/vkubelet/vkubelet/e2e/agent"
	"github.com/vkubelet/vkubelet/e2e/child"
	"github.com/vkubelet/vkubelet/e2e/expect"
)

// Standby prepares another agent for the same Node, with n's settings and identity as
// they are now. It has its own state, log and Proxy, and shares the namespace, the
// histories and the scratch folder. Run it with Launch: Start is content with any
// agent behind the Node. At the test's end it stops first, and n ends the pods.
func (n *Node) Standby() *Node {
	n.T.Helper()
	number := Suite.nodes.Add(1)
	s := *n
	s.Agent = &agent.Agent{
		Binary: n.Binary, Name: n.Name, Dir: filepath.Join(Suite.dir, fmt.Sprintf("standby-%d", number)),
		FirstUID: Suite.firstUID + number*agent.UIDsPerAgent,
		Env:      slices.Clone(n.Env),
	}
	s.Proxy, s.process, s.AfterStop = NewProxy(n.T, n.Cluster.Address), nil, nil
	expect.NoError(n.T, os.Mkdir(s.Dir, 0o711))
	s.ActAs(n.user)
	n.T.Cleanup(func() {
		if s.process == nil {
			return
		}
		s.Proxy.Restore() // So that it can give up the lease.
		s.process.Stop(15 * time.Second)
		if n.process == nil {
			n.process = s.process // An ended run, which n's clean-up follows with its own.
		}
		if s.AfterStop != nil {
			s.AfterStop()
		}
		if err := s.Sweep(expect.Patience / 4); err != nil {
			s.T.Error(err)
		}
		if s.T.Failed() {
			s.T.Logf("the log of a standby of %s:\n%s", s.Name, child.Tail(s.Log(), 60))
		}
	})
	return &s
}
