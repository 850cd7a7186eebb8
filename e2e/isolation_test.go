package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/agent"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

func needRoot(t *testing.T) {
	t.Helper()
	if os.Geteuid() != 0 {
		t.Skip("only a root agent gives pods UIDs of their own")
	}
}

// dropRoot makes the agent an unprivileged user, if the tests run as root. It returns the agent's UID.
func dropRoot(n *harness.Node) int {
	n.T.Helper()
	if os.Geteuid() != 0 {
		return os.Geteuid()
	}
	uid := n.FirstUID + agent.UIDsPerAgent - 1
	n.User = &syscall.Credential{Uid: uid, Gid: uid}
	for _, path := range []string{n.Dir, n.Kubeconfig()} {
		expect.NoError(n.T, os.Chown(path, int(uid), int(uid)))
	}
	return int(uid)
}

func TestProcessWorksInItsSandboxFolder(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	n.SetConfigMap("config", map[string]string{"key": "value"})
	pod := n.Pod("sandbox", "")
	harness.MainOf(pod).Command = []string{"/bin/sh"}
	harness.MainOf(pod).Args = []string{"-c", `[ . -ef "$CONTAINER_SANDBOX_MOUNT_POINT" ] && touch writable && cat "$0"`,
		"$(CONTAINER_SANDBOX_MOUNT_POINT)/config/key"}
	harness.Mount(pod, "config", harness.ConfigMapVolume("config"))
	expect.Equal(t, "output", n.Output(pod), "value")
}

func TestProcessInheritsNothingOfTheAgent(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t, "CLOUD_PASSWORD=agents-own")
	for name := range environment(n, n.Pod("env", "")) {
		if name == "CLOUD_PASSWORD" || name == "KUBECONFIG" || strings.Contains(name, "KUBELET_") {
			t.Errorf("the pod has the agent's %s", name)
		}
	}
	if runtime.GOOS == "linux" {
		expect.Equal(t, "descriptors", n.Output(n.Pod("descriptors", "ls /proc/$$/fd; true")), "0\n1\n2\n")
	}
}

func TestProcessTreeEndsWithItsContainer(t *testing.T) {
	t.Parallel()
	for name, prepare := range map[string]func(*harness.Node){"as the caller": func(*harness.Node) {}, "unprivileged": func(n *harness.Node) { dropRoot(n) }} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := harness.NewNode(t)
			prepare(n)
			n.Start()
			tree := func(file string) string {
				script := `sleep 3600 & note %[1]s $!; (trap '' TERM; sleep 3600 & note %[1]s $!); `
				if runtime.GOOS == "linux" {
					script += `(setsid sleep 3600 & note %[1]s $!); `
				}
				return fmt.Sprintf(script+"note %[1]s-done yes; ", file)
			}
			n.Output(n.Pod("exits", tree("exits")))
			deleted := n.Run(n.Pod("deleted", tree("deleted")+harness.Idle))
			n.Notes("deleted-done", 1)
			n.Delete(deleted)
			n.AwaitGone(deleted)

			for _, word := range slices.Concat(n.Notes("exits", 2), n.Notes("deleted", 2)) {
				pid, err := strconv.ParseInt(word, 10, 32)
				expect.NoError(t, err)
				n.AwaitDeath(int32(pid))
			}
		})
	}
}

func TestProcessUnderRootHasItsOwnUIDAndReadsNoOthersSecrets(t *testing.T) {
	t.Parallel()
	needRoot(t)
	n := harness.StartNode(t)
	n.SetSecret("secret", map[string]string{"key": "hidden"})
	owner := n.Pod("owner", `cat secret/key && note uid "$(id -u)"; `+showRoot)
	harness.Mount(owner, "secret", harness.SecretVolume("secret"))
	n.Run(owner)
	secret, err := filepath.EvalSymlinks(podPath(n, "secret/key"))
	expect.NoError(t, err)

	output := n.Output(n.Pod("neighbour", fmt.Sprintf(`id -u; id -G
		for path in %q %q %q %q; do if [ -r "$path" ]; then echo "$path"; fi; done`,
		podPath(n, "secret/key"), secret, n.Kubeconfig(), n.StateDir())))
	fields := strings.Fields(output)
	if len(fields) != 2 {
		t.Fatalf("want a UID, one group and no readable path, got:\n%s", output)
	}
	expect.Equal(t, "in root's group", fields[1] == "0", false)
	uids := []string{fields[0], n.Notes("uid", 1)[0]}
	expect.Equal(t, "the pods share a UID", uids[0] == uids[1], false)
	for _, text := range uids {
		uid, err := strconv.ParseUint(text, 10, 32)
		expect.NoError(t, err)
		expect.Equal(t, "UID "+text+" is in the range", uint32(uid)-n.FirstUID < agent.UIDsPerAgent, true)
	}
}

func TestProcessHonoursRunAsUserWhereTheOperatorAllowsIt(t *testing.T) {
	t.Parallel()
	needRoot(t)
	n := harness.NewNode(t, "VKUBELET_PROCESS_ALLOW_RUN_AS_USER=true")
	// Leave the end of this test's UIDs out of the agent's range, and ask for one of those.
	n.Env = append(n.Env, fmt.Sprintf("VKUBELET_PROCESS_UID_RANGE=%d-%d", n.FirstUID, n.FirstUID+499))
	n.Start()
	uid := int64(n.FirstUID + 500)
	pod := n.Pod("chosen", "id -u; id -g")
	pod.Spec.SecurityContext = &v1.PodSecurityContext{RunAsUser: &uid, RunAsGroup: new(uid + 1)}
	expect.Equal(t, "IDs", n.Output(pod), fmt.Sprintf("%d\n%d\n", uid, uid+1))
}

func TestProcessNeedsNoRoot(t *testing.T) {
	t.Parallel()
	n := harness.NewNode(t)
	uid := dropRoot(n)
	n.Start()
	n.SetSecret("secret", map[string]string{"key": "hidden"})
	pod := n.Pod("unprivileged", "id -u; cat secret/key; mkdir -p closed/in; chmod 0 closed; note pid $$; await done; exit 5")
	harness.Mount(pod, "secret", harness.SecretVolume("secret"))
	pod = n.Run(pod)
	expect.Equal(t, "exec", n.Kubectl("exec", pod.Name, "--", "id", "-u"), fmt.Sprintln(uid))

	pid := n.PID("pid")
	n.Kill()
	n.Release("done")
	n.AwaitDeath(pid)
	n.Start()
	expect.Equal(t, "ending", endingOf(n.Await(pod, "finish", harness.Finished)), "Error 5")
	expect.Equal(t, "logs", n.Logs(pod), fmt.Sprintf("%d\nhidden", uid))
	n.Delete(pod)
	awaitNoTraces(n, pod)
}
