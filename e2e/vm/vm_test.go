// Package vm takes the Debian package through its life on a machine with systemd
// and cgroup v2, under QEMU. Run it with `make test-vm`.
//
// Steps can be left out. Most need only install and join, and some the CSI volume:
//
//	make test-vm E2E_FLAGS='-hold -run "Package/^(install|join|CSI|newer|user|reset)"'
package vm

import (
	"context"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"strings"
	"testing"
	"time"

	"github.com/vkubelet/vkubelet/e2e/child"
	"github.com/vkubelet/vkubelet/e2e/expect"
)

const (
	agentUnit    = "vkubelet.service"
	keeperUnit   = "vkubelet-keeper.service"
	shutdownUnit = "vkubelet-shutdown.service"
	envFile      = "/etc/vkubelet/vkubelet.env"
	nodeName     = "vm"

	// These are arguments for pgrep.
	servingKeeper   = "-f '^/usr/bin/vkubelet keeper service'"
	lingeringKeeper = "-f '^/usr/bin/vkubelet keeper linger'"
)

var (
	deb  = flag.String("deb", "", "the package to test")
	hold = flag.Bool("hold", false, "after a failure, keep the VM and the cluster until an interrupt")
)

// story is what the steps share.
type story struct {
	*cluster
	vm    *guest
	token string
	// pristine is what the machine had before the agent first ran.
	pristine string
	// addresses and restarts are those of the pods that come back with no API server.
	addresses map[string]string
	restarts  map[string]int32
}

func TestPackage(t *testing.T) {
	if *deb == "" {
		t.Skip("run make test-vm")
	}
	for _, program := range []string{"qemu-system-x86_64", "socat", "ssh", "swtpm", "busybox", "dpkg-deb"} {
		if _, err := exec.LookPath(program); err != nil {
			t.Fatalf("%v: install busybox-static, debootstrap, openssh-client, qemu-system-x86, socat and swtpm", err)
		}
	}
	expect.Patience = 4 * time.Minute // Emulation is slow.
	s := &story{cluster: startCluster(t), addresses: map[string]string{}, restarts: map[string]int32{}}
	s.vm = boot(t, s.Address, s.registry.Host, packages(t))

	for _, step := range []struct {
		name string
		run  func(*testing.T)
	}{
		{"install", s.install},
		{"bad configuration", s.badConfiguration},
		{"join", s.join},
		{"no user namespace", s.noUserNamespace},
		{"pods", s.pods},
		{"out of memory", s.outOfMemory},
		{"metrics", s.metrics},
		{"device plugin", s.devicePlugin},
		{"resize", s.resize}, // From here on, one pod holds nearly all the CPU.
		{"stats", s.stats},
		{"AppArmor", s.appArmor},
		{"CSI volume", s.csiVolume},
		{"upgrade", s.upgrade},
		{"keeper restart", s.keeperRestart},
		{"exit codes", s.exitCodes},
		{"hung keeper", s.hungKeeper},
		{"agent crash", s.agentCrash},
		{"offline key", s.offlineKey},
		{"edge pods", s.prepareEdge},
		{"doctor", s.doctor},
		{"reboot with the uplink down", s.reboot},
		{"cleared TPM", s.clearedTPM},
		{"power cut", s.powerCut},
		{"newer kernel", s.newerKernel},
		{"user namespace", s.userNamespace},
		{"reset", s.reset},
		{"older kernel", s.olderKernel},
		{"process provider in a delegated slice", s.delegatedSlice},
		{"process provider in a user's unit", s.userUnit},
		{"process provider", s.processProvider},
		{"remove", s.remove},
	} {
		// Later steps build on this one, which may differ from what is expected but must get to its end.
		ended := false
		if !t.Run(step.name, func(t *testing.T) { step.run(t); ended = true }) && !ended {
			break
		}
	}
	if t.Failed() {
		s.explain(t)
	}
}

func (s *story) explain(t *testing.T) {
	journal, err := s.vm.try(t.Context(), "journalctl --lines=80 --unit='vkubelet*'", nil)
	t.Logf("the journal (%v):\n%s\nthe console:\n%s", err, journal, child.Tail(s.vm.console, 15))
	if *hold {
		fmt.Printf("Holding.\n  ssh %s\n  %s --kubeconfig=%s\n", strings.Join(s.vm.sshArgs(), " "), s.tools.Kubectl, s.Kubeconfig)
		ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
		defer stop()
		<-ctx.Done()
	}
}
