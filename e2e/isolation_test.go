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
)

func needRoot(t *testing.T) {
	t.Helper()
	if os.Geteuid() != 0 {
		t.Skip("only a root agent gives pods UIDs of their own")
	}
}

// dropRoot makes the agent an unprivileged user, if the tests run as root. It returns the agent's UID.
func (n *node) dropRoot() int {
	n.t.Helper()
	if os.Geteuid() != 0 {
		return os.Geteuid()
	}
	uid := n.FirstUID + agent.UIDsPerAgent - 1
	n.User = &syscall.Credential{Uid: uid, Gid: uid}
	for _, path := range []string{n.Dir, n.Kubeconfig()} {
		check(n.t, os.Chown(path, int(uid), int(uid)))
	}
	return int(uid)
}

func TestProcessWorksInItsSandboxFolder(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	n.setConfigMap("config", map[string]string{"key": "value"})
	pod := n.pod("sandbox", "")
	mainOf(pod).Command = nil
	mainOf(pod).Args = []string{"/bin/sh", "-c", `[ . -ef "$CONTAINER_SANDBOX_MOUNT_POINT" ] && touch writable && cat "$0"`,
		"$(CONTAINER_SANDBOX_MOUNT_POINT)/config/key"}
	mount(pod, "config", configMapVolume("config"))
	equal(t, "output", n.output(pod), "value")
}

func TestProcessInheritsNothingOfTheAgent(t *testing.T) {
	t.Parallel()
	n := startNode(t, "CLOUD_PASSWORD=agents-own")
	for name := range n.environment(n.pod("env", "")) {
		if name == "CLOUD_PASSWORD" || name == "KUBECONFIG" || strings.Contains(name, "KUBELET_") {
			t.Errorf("the pod has the agent's %s", name)
		}
	}
	if runtime.GOOS == "linux" {
		equal(t, "descriptors", n.output(n.pod("descriptors", "ls /proc/$$/fd; true")), "0\n1\n2\n")
	}
}

func TestProcessTreeEndsWithItsContainer(t *testing.T) {
	t.Parallel()
	for name, prepare := range map[string]func(*node){"as the caller": func(*node) {}, "unprivileged": func(n *node) { n.dropRoot() }} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := newNode(t)
			prepare(n)
			n.start()
			tree := func(file string) string {
				script := `sleep 3600 & note %[1]s $!; (trap '' TERM; sleep 3600 & note %[1]s $!); `
				if runtime.GOOS == "linux" {
					script += `(setsid sleep 3600 & note %[1]s $!); `
				}
				return fmt.Sprintf(script+"note %[1]s-done yes; ", file)
			}
			n.output(n.pod("exits", tree("exits")))
			deleted := n.run(n.pod("deleted", tree("deleted")+idle))
			n.notes("deleted-done", 1)
			n.delete(deleted)
			n.awaitGone(deleted)

			for _, word := range slices.Concat(n.notes("exits", 2), n.notes("deleted", 2)) {
				pid, err := strconv.ParseInt(word, 10, 32)
				check(t, err)
				n.awaitDeath(int32(pid))
			}
		})
	}
}

func TestProcessUnderRootHasItsOwnUIDAndReadsNoOthersSecrets(t *testing.T) {
	t.Parallel()
	needRoot(t)
	n := startNode(t)
	n.setSecret("secret", map[string]string{"key": "hidden"})
	owner := n.pod("owner", `cat secret/key && note uid "$(id -u)"; `+showRoot)
	mount(owner, "secret", secretVolume("secret"))
	n.run(owner)
	secret, err := filepath.EvalSymlinks(n.podPath("secret/key"))
	check(t, err)

	output := n.output(n.pod("neighbour", fmt.Sprintf(`id -u; id -G
		for path in %q %q %q %q; do if [ -r "$path" ]; then echo "$path"; fi; done`,
		n.podPath("secret/key"), secret, n.Kubeconfig(), n.StateDir())))
	fields := strings.Fields(output)
	if len(fields) != 2 {
		t.Fatalf("want a UID, one group and no readable path, got:\n%s", output)
	}
	equal(t, "in root's group", fields[1] == "0", false)
	uids := []string{fields[0], n.notes("uid", 1)[0]}
	equal(t, "the pods share a UID", uids[0] == uids[1], false)
	for _, text := range uids {
		uid, err := strconv.ParseUint(text, 10, 32)
		check(t, err)
		equal(t, "UID "+text+" is in the range", uint32(uid)-n.FirstUID < agent.UIDsPerAgent, true)
	}
}

func TestProcessHonoursRunAsUserWhereTheOperatorAllowsIt(t *testing.T) {
	t.Parallel()
	needRoot(t)
	n := newNode(t, "VKUBELET_PROCESS_ALLOW_RUN_AS_USER=true")
	// Leave the end of this test's UIDs out of the agent's range, and ask for one of those.
	n.Env = append(n.Env, fmt.Sprintf("VKUBELET_PROCESS_UID_RANGE=%d-%d", n.FirstUID, n.FirstUID+499))
	n.start()
	uid := int64(n.FirstUID + 500)
	pod := n.pod("chosen", "id -u; id -g")
	pod.Spec.SecurityContext = &v1.PodSecurityContext{RunAsUser: &uid, RunAsGroup: new(uid + 1)}
	equal(t, "IDs", n.output(pod), fmt.Sprintf("%d\n%d\n", uid, uid+1))
}

func TestProcessNeedsNoRoot(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	uid := n.dropRoot()
	n.start()
	n.setSecret("secret", map[string]string{"key": "hidden"})
	pod := n.pod("unprivileged", "id -u; cat secret/key; mkdir -p closed/in; chmod 0 closed; note pid $$; await done; exit 5")
	mount(pod, "secret", secretVolume("secret"))
	pod = n.run(pod)
	equal(t, "exec", n.kubectl("exec", pod.Name, "--", "id", "-u"), fmt.Sprintln(uid))

	pid := n.pid("pid")
	n.kill()
	n.release("done")
	n.awaitDeath(pid)
	n.start()
	equal(t, "ending", ending(statusOf(n.await(pod, "finish", finished), "main").State), "Error 5")
	equal(t, "logs", n.logs(pod), fmt.Sprintf("%d\nhidden", uid))
	n.delete(pod)
	n.awaitNoTraces(pod)
}
