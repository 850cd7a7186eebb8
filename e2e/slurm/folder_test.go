package slurm

import (
	"context"
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/slurmsite"
	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor/crilog"
)

// mountOnEachNode covers a folder with a mount of its own on either node. Like a
// client of NFS, each remembers names and sizes for a minute. It returns the folder behind both.
func mountOnEachNode(t *testing.T, dir string) (server string) {
	t.Helper()
	if _, err := exec.LookPath("bindfs"); err != nil {
		t.Skip(err)
	}
	admin := slurmsite.Admin()
	server, err := slurmsite.User().MkdirTemp()
	expect.NoError(t, err)
	onEachNode := func(program string, args ...string) {
		harness.Succeed(t, site.CommandOnNode(context.Background(), admin, program, args...))
		runAs(t, admin, program, args...)
	}
	onEachNode("bindfs", "-o", "allow_other,attr_timeout=60,entry_timeout=60,negative_timeout=2", server, dir)
	t.Cleanup(func() { onEachNode("umount", "--lazy", dir) })
	return server
}

func TestPodsOnAFolderThatEachNodeCaches(t *testing.T) {
	t.Parallel()
	shared, err := slurmsite.User().MkdirTemp()
	expect.NoError(t, err)
	mountOnEachNode(t, shared)
	n := newNode(t, "VKUBELET_SLURM_SHARED_DIR="+shared)
	n.shared = shared
	n.AfterStop = n.awaitNoJobs
	n.Start()
	start := func(name string) (*v1.Pod, string) {
		pod := n.Await(n.Create(n.pod(name, "echo first; await "+name+"; echo last; exit 7")), "be Ready", harness.Ready)
		n.AwaitLogs(pod, "first")
		dir := n.awaitJob(pod).workDir
		// From here on, the login node remembers these as they are.
		expect.Eventually(t, "the job's files to show", func(context.Context) error {
			_, logErr := os.ReadFile(filepath.Join(dir, "logs/main/0.log"))
			_, reportErr := os.ReadFile(filepath.Join(dir, "report.json"))
			return errors.Join(logErr, reportErr)
		})
		return pod, dir
	}
	watched, _ := start("watched")
	unwatched, dir := start("unwatched")

	n.Release("watched")
	n.Await(watched, "finish", harness.Finished)
	expect.Equal(t, "the log", n.Kubectl("logs", watched.Name), "first\nlast\n")

	n.Kill()
	n.Release("unwatched")
	n.awaitNoJobs()
	n.Start()
	unwatched = n.Await(unwatched, "finish", harness.Finished)
	expect.Equal(t, "the end with no agent", harness.Ending(harness.StatusOf(unwatched, "main").State), "Error 7")
	expect.Equal(t, "its log", n.Kubectl("logs", unwatched.Name), "first\nlast\n")
	n.DeleteWithin(unwatched, 1)
	awaitNone(t, "the job's folder", func() []string {
		left, _ := filepath.Glob(dir + "*")
		return left
	})
}

func TestLogIsFollowedAcrossARotationOnAnotherHost(t *testing.T) {
	t.Parallel()
	shared, err := slurmsite.User().MkdirTemp()
	expect.NoError(t, err)
	log, err := crilog.OpenWriter(filepath.Join(mountOnEachNode(t, shared), "0.log"), crilog.Limits{MaxSize: 100})
	expect.NoError(t, err)
	write := func(line string) error { return log.Write(provider.Stdout, []byte(line)) }
	expect.NoError(t, write("first\n"))
	received, sent := io.Pipe()
	ended := make(chan struct{})
	go func() {
		sent.CloseWithError(crilog.ReadShared(t.Context(), filepath.Join(shared, "0.log"), provider.LogOptions{Follow: true}, ended, sent))
	}()
	_, err = io.ReadFull(received, make([]byte, len("first\n")))
	// The second line fits in the first file, and the third does not.
	expect.NoError(t, errors.Join(err, write("second\n"), write("third\n"), log.Close()))
	close(ended)
	rest, err := io.ReadAll(received)
	expect.NoError(t, err)
	expect.Equal(t, "the rest of the log", string(rest), "second\nthird\n")
}

func TestJobKeepsToItsFolderInAColleaguesProject(t *testing.T) {
	t.Parallel()
	user, colleague := slurmsite.User(), slurmsite.Stranger()
	project, err := colleague.MkdirTemp()
	expect.NoError(t, err)
	expect.NoError(t, errors.Join(os.Chown(project, colleague.UID, user.UID), os.Chmod(project, 0o770|os.ModeSetgid)))
	shared := filepath.Join(project, "vkubelet")
	n := newNode(t, "VKUBELET_SLURM_SHARED_DIR="+shared, "VKUBELET_MAX_RESTART_BACKOFF=1s")
	n.shared = shared
	n.AfterStop = n.awaitNoJobs
	n.Start()
	pod := n.pod("moved", "echo hello; [ -e /scratch/again ] || { note runs main; await again; exit 1; }; note runs main; "+idle)
	pod.Spec.RestartPolicy = v1.RestartPolicyAlways
	pod = n.Await(n.Create(pod), "be Ready", harness.Ready)
	dir := n.awaitJob(pod).workDir
	manifest, err := os.ReadFile(filepath.Join(dir, "manifest.json"))
	expect.NoError(t, err)
	expect.Contains(t, "the manifest", string(manifest), `"killWait":30000000000`)

	n.Notes("runs", 1)
	runAs(t, colleague, "sh", "-euc", `mv "$0" "$0.old"; umask 0; mkdir -p "$1/logs"`, shared, dir)
	n.Release("again")
	n.Notes("runs", 2)
	n.AwaitLogs(n.Await(pod, "show its restart", harness.Restarted), "hello")
	expect.Equal(t, "what the colleague's folder got", runAs(t, colleague, "find", shared, "!", "-user", colleague.Name), "")
	runAs(t, colleague, "sh", "-euc", `rm -r "$0"; mv "$0.old" "$0"`, shared)
}
