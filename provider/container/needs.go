//go:build linux

package container

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"

	"github.com/moby/sys/capability"
	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor/cgroup"
	"github.com/vkubelet/vkubelet/provider/supervisor/containerspec"
	"github.com/vkubelet/vkubelet/provider/supervisor/hostinfo"
)

// CheckHost says, in one message, all that the host lacks for this provider. It changes nothing.
func (s *Settings) CheckHost() error {
	_, err := s.checkHost()
	return err
}

// checkHost also returns the path of the OCI runtime.
func (s *Settings) checkHost() (string, error) {
	var notRoot error
	if os.Geteuid() != 0 {
		notRoot = fmt.Errorf("it needs root: %w", provider.Fix("run vkubelet as root, or set VKUBELET_PROVIDER=process, which needs none"))
	}
	program, noEngine := findEngine(s.Runtime, cgroup.IsHybrid())
	problems := slices.DeleteFunc([]error{notRoot, noEngine, s.Network.Check()}, func(err error) bool { return err == nil })
	if len(problems) > 0 {
		return "", &provider.Problems{Summary: "the container provider cannot run here", List: problems}
	}
	return program, nil
}

const notCrun = "crun does not work with this host's hybrid cgroup layout"

// findEngine prefers crun, which starts containers sooner, but it refuses a host
// that mounts cgroup v1 and v2 side by side.
func findEngine(asked string, hybrid bool) (string, error) {
	if asked != "" {
		program, err := exec.LookPath(asked)
		switch {
		case err != nil:
			return "", fmt.Errorf("VKUBELET_OCI_RUNTIME=%s cannot be run (%w): %w", asked, errors.Unwrap(err), provider.Fix("install it, or unset the variable"))
		case hybrid && isCrun(program):
			return "", fmt.Errorf("%s: %w", notCrun, provider.Fix("install runc and unset VKUBELET_OCI_RUNTIME, or boot with systemd.unified_cgroup_hierarchy=1"))
		}
		return filepath.Abs(program)
	}
	crun, crunErr := exec.LookPath("crun")
	runc, runcErr := exec.LookPath("runc")
	switch {
	case crunErr == nil && !hybrid:
		return crun, nil
	case runcErr == nil:
		return runc, nil
	case hybrid:
		return "", fmt.Errorf("runc is not on PATH, and %s: %w", notCrun, provider.Fix("install runc (apt install runc, dnf install runc)"))
	default:
		return "", fmt.Errorf("neither crun nor runc is on PATH: %w", provider.Fix("install one (apt install crun, dnf install crun), or set VKUBELET_OCI_RUNTIME"))
	}
}

// hostFacts do not change while the agent runs.
type hostFacts struct {
	node          provider.NodeInfo
	engineVersion string
	// capabilities are those that the agent can pass on.
	capabilities []string
	seLinux      bool
	seccomp      bool
	// recursiveReadOnly says that the kernel can make submounts read-only too.
	recursiveReadOnly bool
	disks             func() stateDisks
}

func readHostFacts(ctx context.Context, stateDir string, engine engine) (facts hostFacts, err error) {
	facts.disks = findDisksOnce(stateDir)
	if facts.node, err = hostinfo.Node(ctx, stateDir); err != nil {
		return facts, err
	}
	if facts.engineVersion, err = engine.version(ctx); err != nil {
		return facts, err
	}
	own, err := capability.NewPid2(0)
	if err == nil {
		err = own.Load()
	}
	if err != nil {
		return facts, fmt.Errorf("reading the agent's capabilities: %w", err)
	}
	for _, known := range capability.ListKnown() {
		if own.Get(capability.BOUNDING, known) {
			facts.capabilities = append(facts.capabilities, containerspec.CapabilityName(known.String()))
		}
	}
	facts.seLinux = exists("/sys/fs/selinux/enforce")
	facts.seccomp = exists("/proc/sys/kernel/seccomp")
	// A call that changes nothing succeeds from Linux 5.12.
	facts.recursiveReadOnly = unix.MountSetattr(-1, "", 0, &unix.MountAttr{}) == nil
	return facts, nil
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}
