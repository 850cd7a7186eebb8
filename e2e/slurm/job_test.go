package slurm

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/machine"
	"github.com/vkubelet/vkubelet/e2e/slurmsite"
)

// processesWith returns the IDs of the processes that have the text in their command lines, whose
// words end with NUL. It leaves out the shell above each pod process.
func processesWith(text string) (pids []int) {
	files, _ := filepath.Glob("/proc/[0-9]*/cmdline")
	for _, file := range files {
		if line, _ := os.ReadFile(file); strings.Contains(string(line), text) && !strings.HasPrefix(string(line), "/bin/sh\x00-c\x00\"$@\"") {
			pid, _ := strconv.Atoi(filepath.Base(filepath.Dir(file)))
			pids = append(pids, pid)
		}
	}
	return pids
}

// processesOf returns the job's two.
func processesOf(t *testing.T, job slurmJob) (batchStep, podProcess int) {
	t.Helper()
	steps, pods := processesWith("slurm-job\x00"+job.workDir), processesWith(`"Dir":"`+job.workDir)
	if len(steps) != 1 || len(pods) != 1 {
		t.Fatalf("job %s has the batch steps %v and the pod processes %v", job.id, steps, pods)
	}
	return steps[0], pods[0]
}

func scratchFolders(job slurmJob) []string {
	folders, _ := filepath.Glob(fmt.Sprintf("%s/vkubelet_*_%s_%s_*", slurmsite.ComputeTmp, slurmsite.ComputeHost, job.id))
	return folders
}

func awaitNone[T any](t *testing.T, what string, list func() []T) {
	t.Helper()
	expect.Eventually(t, what+" to be gone", func(context.Context) error {
		if left := list(); len(left) > 0 {
			return fmt.Errorf("left are %v", left)
		}
		return nil
	})
}

// servePage serves "outside" on the login node, and returns a command that prints it.
func servePage(t *testing.T) string {
	t.Helper()
	listener, err := net.Listen("tcp", machine.IP+":0")
	expect.NoError(t, err)
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "outside") })}
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(func() { server.Close() })
	return "wget -qO- " + listener.Addr().String()
}

// pathWith returns a folder that has the users' programs, but of pasta and slirp4netns only the given files.
func pathWith(t *testing.T, egress ...string) (dir string) {
	t.Helper()
	dir, err := slurmsite.User().MkdirTemp()
	expect.NoError(t, err)
	for _, folder := range filepath.SplitList(slurmsite.Path) {
		programs, _ := filepath.Glob(folder + "/*")
		for _, program := range programs {
			if name := filepath.Base(program); name != "pasta" && name != "slirp4netns" || slices.Contains(egress, program) {
				_ = os.Symlink(program, filepath.Join(dir, name)) // The first of a name stays.
			}
		}
	}
	return dir
}

func podIPVariable() v1.EnvVar {
	return v1.EnvVar{Name: "IP", ValueFrom: &v1.EnvVarSource{FieldRef: &v1.ObjectFieldSelector{FieldPath: "status.podIP"}}}
}

// The test holds every GPU, so it is not parallel.
func TestJobStartsAndRestartsAloneAndFindsTheMovedAgent(t *testing.T) {
	n := startNode(t)
	release := occupy(t, fmt.Sprint("--gres=gpu:", slurmsite.GPUs))
	n.SetSecret("word", map[string]string{"word": "first"})
	pod := n.pod("alone", `note runs "$WORD@$IP"; [ -e /scratch/failed ] || { touch /scratch/failed; exit 3; }; await again; rm /scratch/again; exit 4`)
	pod.Spec.RestartPolicy = v1.RestartPolicyAlways
	main := harness.MainOf(pod)
	main.Resources.Limits = v1.ResourceList{"nvidia.com/gpu": resource.MustParse("1")}
	main.Env = append(main.Env,
		v1.EnvVar{Name: "WORD", ValueFrom: &v1.EnvVarSource{SecretKeyRef: &v1.SecretKeySelector{LocalObjectReference: harness.Ref("word"), Key: "word"}}},
		podIPVariable())
	pod = n.Create(pod)
	n.awaitJob(pod)
	n.Kill()
	release()
	const first = "first@192.0.0.100"
	expect.Equal(t, "the runs with no agent", n.Notes("runs", 2), []string{first, first})

	// The next agent has another port.
	n.SetSecret("word", map[string]string{"word": "second"})
	n.Start()
	pod = n.Await(pod, "show its restart", harness.Restarted)
	expect.Equal(t, "the first run's end", harness.Ending(harness.StatusOf(pod, "main").LastTerminationState), "Error 3")
	expect.Eventually(t, "exec to work", func(context.Context) error { return n.Command("exec", pod.Name, "--", "true").Run() })
	n.Release("again")
	expect.Equal(t, "the next run", n.Notes("runs", 3)[2], "second@192.0.0.100")
	n.DeleteWithin(pod, 1)
}

func TestPodsGetOutThroughEitherProgram(t *testing.T) {
	t.Parallel()
	fetch := servePage(t)
	for _, program := range []string{"/usr/bin/pasta", "/usr/bin/slirp4netns"} {
		t.Run(filepath.Base(program), func(t *testing.T) {
			t.Parallel()
			if _, err := exec.LookPath(program); err != nil {
				t.Skip(err)
			}
			n := startNode(t, "PATH="+pathWith(t, program))
			pod := n.pod("out", "httpd -p 80 && note page $("+fetch+")")
			harness.MainOf(pod).SecurityContext = &v1.SecurityContext{RunAsUser: new(int64(1000))}
			n.Create(pod)
			expect.Equal(t, "the page", n.Notes("page", 1), []string{"outside"})
		})
	}
}

func TestComputeNodeWithNeitherProgramRunsOnlyHostNetworkPods(t *testing.T) {
	t.Parallel()
	n := startNode(t, "PATH="+pathWith(t))

	private := n.Create(n.pod("private", "true"))
	public := n.pod("public", `note address "$IP"`)
	public.Spec.HostNetwork = true
	harness.MainOf(public).Env = append(harness.MainOf(public).Env, podIPVariable())
	n.Create(public)
	expect.Contains(t, "the message", n.Await(private, "finish", harness.Finished).Status.Message,
		"neither pasta nor slirp4netns", "spec.hostNetwork", "VKUBELET_SLURM_NETWORK")
	expect.Equal(t, "the address on the host's network", n.Notes("address", 1), []string{slurmsite.ComputeIP})
}

// stoppingPod answers SIGTERM by noting a page, which takes its network and its image.
func (n node) stoppingPod(name, fetch string) *v1.Pod {
	pod := n.pod(name, `note runs main; trap 'sleep 1; note steps main-$(`+fetch+`); exit 0' TERM; note ready main; idle`)
	pod.Spec.RestartPolicy = v1.RestartPolicyAlways
	return pod
}

func TestPodStopsGracefullyBeforeTheTimeLimit(t *testing.T) {
	t.Parallel()
	n := startNode(t, "VKUBELET_SLURM_TIME_LIMIT=1m")
	pod := n.stoppingPod("limited", servePage(t))
	harness.MainOf(pod).Lifecycle = &v1.Lifecycle{PreStop: harness.Hook("note steps hook")}
	sidecar := n.container("sidecar", "trap 'note steps sidecar; exit 0' TERM; idle")
	sidecar.RestartPolicy = new(v1.ContainerRestartPolicyAlways)
	pod.Spec.InitContainers = []v1.Container{sidecar}
	pod = n.Await(n.Create(pod), "be Ready", harness.Ready)
	job := n.awaitJob(pod)

	pod = n.Await(pod, "finish", harness.Finished)
	expect.Equal(t, "the phase", pod.Status.Phase, v1.PodFailed)
	expect.Contains(t, "the message", pod.Status.Message, "time limit")
	expect.Equal(t, "the steps", n.Notes("steps", 3), []string{"hook", "main-outside", "sidecar"})
	n.awaitNoJobs()
	expect.Equal(t, "the job's state", n.awaitJob(pod).state, "FAILED")
	expect.Equal(t, "scratch folders", scratchFolders(job), nil)
}

func TestPodStopsGracefullyOnScancel(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	pod := n.Create(n.stoppingPod("cancelled", servePage(t)))
	n.Notes("ready", 1)
	runAs(t, slurmsite.User(), "scancel", n.awaitJob(pod).id)

	pod = n.Await(pod, "finish", harness.Finished)
	expect.Equal(t, "the phase", pod.Status.Phase, v1.PodFailed)
	expect.Equal(t, "the container's end", harness.Ending(harness.StatusOf(pod, "main").State), "Completed 0")
	expect.Equal(t, "the last step", n.Notes("steps", 1)[0], "main-outside")
	expect.Equal(t, "the runs", n.Notes("runs", 1), []string{"main"})
}

func TestNothingOutlivesEitherProcessOfAJob(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	start := func(name string) (*v1.Pod, slurmJob) {
		script := "mkdir -p /cache/module; chmod 0 /cache; echo last words; : " + n.Name + name + "; " + idle
		pod := n.Await(n.Create(n.pod(name, script)), "be Ready", harness.Ready)
		n.AwaitLogs(pod, "last words")
		return pod, n.awaitJob(pod)
	}
	expectEnd := func(pod *v1.Pod) *v1.Pod {
		awaitNone(t, "the container", func() []int { return processesWith(n.Name + pod.Name) })
		pod = n.Await(pod, "finish", harness.Finished)
		expect.Equal(t, "the phase", pod.Status.Phase, v1.PodFailed)
		n.AwaitLogs(pod, "last words")
		return pod
	}

	pod, abandoned := start("first")
	expect.Equal(t, "scratch folders", len(scratchFolders(abandoned)), 1)
	batchStep, _ := processesOf(t, abandoned)
	expect.NoError(t, syscall.Kill(batchStep, syscall.SIGKILL))
	expectEnd(pod)

	pod, job := start("second")
	awaitNone(t, "the killed job's scratch folder", func() []string { return scratchFolders(abandoned) })
	_, podProcess := processesOf(t, job)
	expect.NoError(t, syscall.Kill(podProcess, syscall.SIGKILL))
	expect.Contains(t, "the message", expectEnd(pod).Status.Message, "ended by a signal (killed)")
	awaitNone(t, "the scratch folder", func() []string { return scratchFolders(job) })
}
