package e2e

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

func TestNoPodReachesTheLocalSocket(t *testing.T) {
	t.Parallel()
	needRoot(t)
	for _, method := range []string{"users", "namespaces", "landlock"} {
		t.Run(method, func(t *testing.T) {
			t.Parallel()
			var n *harness.Node
			if method == "users" {
				n = harness.NewNode(t)
			} else {
				n = confiningNode(t)
			}
			if method == "landlock" {
				n.Restrict = func() error { return deny(false) }
			}
			// The agent's own binary is hidden from confined pods.
			program := filepath.Join(n.Dir, "copy")
			expect.NoError(t, exec.Command("install", n.Binary, program).Run())
			n.Start()

			output := n.Output(n.Pod("curious", fmt.Sprintf(`ln -s %[1]q link
				for dir in %[1]q "$PWD/link"; do VKUBELET_PROVIDER=any VKUBELET_STATE_DIR=$dir %[2]q pods 2>&1; done; true`, n.StateDir(), program)))
			refusal := "only root and the agent's user may reach the agent"
			if method == "namespaces" {
				refusal = "no agent is running"
			}
			expect.Equal(t, "the refusals in "+output, strings.Count(output, refusal), 2)

			for _, user := range []*syscall.Credential{nil, n.User} {
				cmd := localCommand(n, "pods", "-oname")
				cmd.SysProcAttr = &syscall.SysProcAttr{Credential: user}
				expect.Equal(t, "what root and the agent's user see", harness.Succeed(t, cmd), "pod/curious\n")
			}

			dir := filepath.Join(n.StateDir(), "local")
			expect.NoError(t, errors.Join(os.Chmod(n.StateDir(), 0o711), os.Chmod(dir, 0o755), os.Chmod(filepath.Join(dir, "agent.sock"), 0o666)))
			stranger := localCommand(n, "pods")
			stranger.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: n.FirstUID + 1, Gid: n.FirstUID + 1}}
			expectLocalFailure(t, stranger, "serves only root and its own user")
		})
	}
}
