// Package slurmsite runs a real Slurm with Apptainer inside package machine's
// namespaces, which play the login node. The one compute node has a network, a host
// name, processes and a /tmp of its own, and cannot reach the registry.
package slurmsite

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/vkubelet/vkubelet/e2e/child"
	"github.com/vkubelet/vkubelet/e2e/machine"
	"github.com/vkubelet/vkubelet/e2e/registry"
	"github.com/vkubelet/vkubelet/e2e/tools"
	"github.com/vkubelet/vkubelet/provider/providertest/isolate"
)

const (
	// LoginHost has the address machine.IP.
	LoginHost = "login"
	// ComputeHost is the compute node's name, to Slurm too.
	ComputeHost = "compute"
	// ComputeIP is its address, on machine.Link.
	ComputeIP = "198.51.100.2"
	// ComputeNetns is the path of its network namespace.
	ComputeNetns = "/run/netns/" + ComputeHost

	// SharedDir is on both nodes, and anyone may make a folder in it.
	SharedDir = root + "/shared"
	// ComputeTmp is where the login node sees the compute node's /tmp.
	ComputeTmp = root + "/compute-tmp"
	// LogDir has the daemons' logs.
	LogDir = root + "/log"
	// Path is the users' PATH.
	Path = apptainerPrefix + "/bin:/usr/local/bin:/usr/bin:/bin"

	// root is a folder on disk that both nodes have.
	root = "/run/site"
	// apptainerPrefix shows the pinned Apptainer to users, since root's cache is closed to them.
	apptainerPrefix = "/run/apptainer"

	startTimeout = 2 * time.Minute
)

// Site is a running Slurm. Its Start, Stop and Kill methods must not overlap.
type Site struct {
	// Registry is on the login node's loopback.
	Registry *registry.Registry
	// EnforcesMemory says that a job which outgrows its memory is killed. That takes
	// cgroup v1, since on v2 Slurm wants systemd.
	EnforcesMemory bool

	controller, node *child.Process
}

// Install fetches what Run and a control plane need. modules is the folder of package tools.
func Install(modules string) error {
	if err := machine.Install(modules); err != nil || isolate.Possible() != nil {
		return err
	}
	_, err := tools.InstallApptainer(context.Background(), apptainerPrefix, os.Stderr)
	return err
}

// Check says, after Install, why there can be no site here, or which of the other
// programs are missing.
func Check(programs ...string) error {
	if err := isolate.Possible(); err != nil {
		return err
	}
	pinned, err := tools.InstallApptainer(context.Background(), apptainerPrefix, os.Stderr)
	if err != nil {
		return err
	}
	programs = append([]string{"munged", "slurmctld", "slurmd", "sbatch", "busybox", "ip", "nsenter", "unshare"}, programs...)
	if pinned == "" {
		programs = append(programs, "apptainer")
	}
	missing := slices.DeleteFunc(programs, onPath)
	if pinned == "" && !onPath("pasta") && !onPath("slirp4netns") {
		missing = append(missing, "pasta (or slirp4netns)")
	}
	if len(missing) > 0 {
		return errors.New("install " + strings.Join(missing, ", "))
	}
	for _, path := range []string{configDir, "/dev/fuse", "/dev/net/tun"} {
		if _, err := os.Stat(path); err != nil {
			return err
		}
	}
	return nil
}

func onPath(program string) bool {
	_, err := exec.LookPath(program)
	return err == nil
}

// Run calls body on the login node, once jobs can run, and returns its exit code. As
// with isolate.Run, whatever precedes the call happens several times.
func Run(body func(*Site) int) int {
	return machine.Run(func(images *registry.Registry) int {
		site, err := Start(context.Background(), images)
		if err != nil {
			fmt.Fprintln(os.Stderr, "starting Slurm:", err)
			return 1
		}
		return body(site)
	})
}

// Start is Run for a caller that is inside machine.Run already. The site lasts as long as that does.
func Start(ctx context.Context, images *registry.Registry) (*Site, error) {
	_, err := os.Stat("/sys/fs/cgroup/memory/memory.limit_in_bytes")
	site := &Site{Registry: images, EnforcesMemory: err == nil}
	return site, site.start(ctx)
}

func (s *Site) start(ctx context.Context) error {
	if err := furnish(ctx); err != nil {
		return err
	}
	if err := s.configure(); err != nil {
		return err
	}
	if err := startMunge(ctx); err != nil {
		return err
	}
	if err := s.StartController(ctx); err != nil {
		return err
	}
	return s.StartNode(ctx)
}

// AgentEnv makes an agent, run as User, a slurm node that keeps its jobs' files in sharedDir.
func AgentEnv(sharedDir string) []string {
	return append(User().Env(),
		"VKUBELET_PROVIDER=slurm",
		"VKUBELET_NODE_IP="+machine.IP,
		"VKUBELET_LISTEN_ADDRESS=0.0.0.0",
		"VKUBELET_SLURM_SHARED_DIR="+sharedDir,
		"VKUBELET_SLURM_POLL_PERIOD=1s",
	)
}

// Publish copies a program to where users can run it on the login node, and returns that path.
func Publish(program string) (string, error) {
	dir, err := os.MkdirTemp("", "bin")
	if err != nil {
		return "", err
	}
	if _, err := output(exec.Command("install", "--mode=755", program, dir)); err != nil {
		return "", err
	}
	return filepath.Join(dir, filepath.Base(program)), os.Chmod(dir, 0o755)
}
