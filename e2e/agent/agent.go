// Package agent runs the built vkubelet binary as a node on loopback, and clears up
// after it.
package agent

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/vkubelet/vkubelet/e2e/child"
	"github.com/vkubelet/vkubelet/provider/providertest/isolate"
)

// UIDsPerAgent is the size of an agent's range of pod UIDs.
const UIDsPerAgent = 1000

// Agent describes one node. Each Start runs a new process on the same state.
type Agent struct {
	Binary string
	Name   string
	// Dir belongs to this agent alone. It comes from TempDir, or lies in a folder that does.
	Dir string
	// FirstUID begins the UIDs that pods get under root. The end of a pod kills every
	// process of its UID, so no two agents may share any.
	FirstUID uint32
	// Env holds NAME=value settings that add to or replace those of Start.
	Env []string
	// User runs the agent; nil means the caller.
	User *syscall.Credential
	// Netns is the path of the network namespace to run in; empty means the caller's.
	Netns string
	// Restrict, if set, changes the thread from which the agent is started, and so the agent.
	Restrict func() error
}

// RandomFirstUID picks a FirstUID that leaves room for 10,000 agents after it, clear
// of real users and of a vkubelet that is installed on the machine.
func RandomFirstUID() uint32 { return 1_910_000_000 + rand.Uint32N(180_000)*UIDsPerAgent }

// TempDir makes a folder that pods can pass through, whichever UID they have.
func TempDir(prefix string) (string, error) {
	parent := os.TempDir()
	if os.Geteuid() == 0 && !isolate.Inside() {
		parent = "/tmp" // Root's own TMPDIR may be closed to others.
	}
	dir, err := os.MkdirTemp(parent, prefix)
	if err != nil {
		return "", err
	}
	if err := os.Chmod(dir, 0o711); err != nil {
		return "", err
	}
	// Processes are recognised by this path, so it must have one spelling.
	return filepath.EvalSymlinks(dir)
}

// Kubeconfig is where the caller puts the agent's credentials.
func (a *Agent) Kubeconfig() string { return filepath.Join(a.Dir, "kubeconfig") }

// StateDir is the agent's state directory.
func (a *Agent) StateDir() string { return filepath.Join(a.Dir, "state") }

// KubeletDir stands in for /var/lib/kubelet, which is the host's.
func (a *Agent) KubeletDir() string { return filepath.Join(a.Dir, "kubelet") }

// Log is the file with the output of every run.
func (a *Agent) Log() string { return filepath.Join(a.Dir, "agent.log") }

// GiveToUser makes Dir and the kubeconfig the User's, if there is one.
func (a *Agent) GiveToUser() error {
	if a.User == nil {
		return nil
	}
	uid, gid := int(a.User.Uid), int(a.User.Gid)
	return errors.Join(os.Chown(a.Dir, uid, gid), os.Chown(a.Kubeconfig(), uid, gid))
}

// Start runs the agent, by default with the process provider. It does not wait for the Node.
func (a *Agent) Start() (*child.Process, error) {
	return child.StartAfter(a.Restrict, a.Subcommand(), a.Log())
}

// Subcommand prepares a run of the binary with the agent's settings.
func (a *Agent) Subcommand(args ...string) *exec.Cmd {
	cmd := child.CommandIn(a.Netns, a.Binary, args...)
	cmd.Dir = a.Dir
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: a.User}
	if a.Netns != "" && a.User != nil {
		// Only root may enter the namespace, so nsenter becomes the user after that.
		cmd.Args = slices.Insert(cmd.Args, 1, fmt.Sprint("--setuid=", a.User.Uid), fmt.Sprint("--setgid=", a.User.Gid))
		cmd.SysProcAttr.Credential = nil
	}
	cmd.Env = append([]string{
		// Pods and tests share folders, any host must do, and the credentials are throwaway.
		"VKUBELET_PROCESS_UNCONFINED=true",
		"PATH=/usr/local/bin:/usr/bin:/bin",
		"KUBECONFIG=" + a.Kubeconfig(),
		"KUBELET_PORT=0",
		"VKUBELET_PROVIDER=process",
		"VKUBELET_NODE_NAME=" + a.Name,
		"VKUBELET_NODE_IP=127.0.0.1",
		"VKUBELET_LISTEN_ADDRESS=127.0.0.1",
		"VKUBELET_METRICS_ADDR=off",
		"VKUBELET_STATE_DIR=" + a.StateDir(),
		"VKUBELET_KUBELET_DIR=" + a.KubeletDir(),
		fmt.Sprintf("VKUBELET_PROCESS_UID_RANGE=%d-%d", a.FirstUID, a.FirstUID+UIDsPerAgent-1),
	}, a.Env...)
	return cmd
}

// CheckReady returns nil if the agent's Node is Ready.
func (a *Agent) CheckReady(ctx context.Context, client kubernetes.Interface) error {
	node, err := client.CoreV1().Nodes().Get(ctx, a.Name, metav1.GetOptions{})
	if err != nil {
		return err
	}
	for _, condition := range node.Status.Conditions {
		if condition.Type == v1.NodeReady && condition.Status == v1.ConditionTrue {
			return nil
		}
	}
	return errors.New("the Node is not Ready")
}
