package upgrade

import (
	"errors"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/vkubelet/vkubelet/e2e/agent"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/tools"
)

// The first release confined nothing, and gave pods paths through the link.
func TestAdoptedProcessRestartsConfinedWithTheStateBehindALink(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("an ordinary user's machine may be unable to confine")
	}
	n := newNode(t, hostProcesses)
	uid, hidden := n.FirstUID+agent.UIDsPerAgent-1, filepath.Join(n.Dir, ".hidden")
	expect.NoError(t, errors.Join(os.Mkdir(hidden, 0o755), os.Symlink(n.Dir, filepath.Join(hidden, "link"))))
	n.User = &syscall.Credential{Uid: uid, Gid: uid}
	expect.NoError(t, n.GiveToUser())
	n.Env = append(n.Env, "VKUBELET_PROCESS_UNCONFINED=", "HOME="+n.Dir, "VKUBELET_STATE_DIR="+filepath.Join(hidden, "link", "state"))
	n.install(setup.binaries[tools.Releases()[0]])
	n.Start()
	pod := n.Pod("adopted", "echo run >>kept/runs; "+harness.Idle)
	pod.Spec.RestartPolicy = v1.RestartPolicyAlways
	harness.MainOf(pod).Resources.Limits = v1.ResourceList{v1.ResourceMemory: resource.MustParse("32Mi")}
	harness.Mount(pod, "kept", v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}})
	pod = n.Run(pod)
	n.awaitOutput(pod, "cat kept/runs 2>&1 || true", "run")

	n.Stop()
	n.install(n.today)
	n.Start()
	// Only its marker tells whose a detached exec is.
	n.exec(pod, `perl -e 'vec($held, 64 << 20, 8) = 1; sleep 3600' >/dev/null 2>&1 &`)
	n.checkRestart(pod, "OOMKilled 137")
	n.awaitOutput(pod, "cat kept/runs "+n.Kubeconfig()+" 2>/dev/null || true", "run\nrun")
}
