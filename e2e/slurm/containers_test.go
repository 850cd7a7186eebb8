package slurm

import (
	"fmt"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/registry"
	"github.com/vkubelet/vkubelet/e2e/slurmsite"
)

// startNodeWithProgram puts a shell script first on the agent's PATH, and so on its jobs'.
func startNodeWithProgram(t *testing.T, name, script string) node {
	t.Helper()
	dir, err := slurmsite.User().MkdirTemp()
	expect.NoError(t, err)
	expect.NoError(t, harness.WriteFile(filepath.Join(dir, name), []byte("#!/bin/sh\n"+script+"\n"), 0o755))
	return startNode(t, "PATH="+dir+":"+slurmsite.Path)
}

func TestApptainersFailureIsShownInItsWords(t *testing.T) {
	t.Parallel()
	n := startNodeWithProgram(t, "apptainer", fmt.Sprintf(`APPTAINER_BIND=/not/there PATH=%s exec apptainer "$@"`, slurmsite.Path))
	pod := n.Await(n.Create(n.pod("unmade", "true")), "finished", harness.Finished)
	state := harness.StatusOf(pod, "main").State
	expect.Equal(t, "the end", harness.Ending(state), "StartError 128")
	expect.Contains(t, "the message", state.Terminated.Message, "apptainer: FATAL:", "/not/there doesn't exist")
	expect.Equal(t, "the log", n.Logs(pod), "")
}

func TestContainersStartAsTheirSpecsSay(t *testing.T) {
	t.Parallel()
	n := startNodeWithProgram(t, "nvidia-smi", "echo the driver answers")
	const oddText = "a,b:c \"d\" '$e' `f`\n\\g"
	const oddPath = "/" + oddText

	pod := n.pod("specs", `
		note runs "$(ls /written 2>/dev/null || echo fresh)"; touch /written "/$ODD/shared"
		head -c 83886080 /dev/zero >/large && echo "pid $$ in $PWD"; trap 'exit 0' TERM USR1; idle`)
	pod.Spec.RestartPolicy = v1.RestartPolicyAlways
	pod.Spec.Volumes = append(pod.Spec.Volumes, v1.Volume{Name: "odd", VolumeSource: v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}}})
	main := harness.MainOf(pod)
	main.WorkingDir = "/not/in/image"
	main.Env = append(main.Env, v1.EnvVar{Name: "ODD", Value: oddText}, v1.EnvVar{Name: "PS1", Value: ""})
	main.VolumeMounts = append(main.VolumeMounts, v1.VolumeMount{Name: "odd", MountPath: oddPath})
	restricted := n.container("restricted", idle)
	restricted.VolumeMounts = append(restricted.VolumeMounts, v1.VolumeMount{Name: "odd", MountPath: "/odd", ReadOnly: true})
	restricted.SecurityContext = &v1.SecurityContext{
		RunAsUser: new(int64(4321)), RunAsGroup: new(int64(8765)), RunAsNonRoot: new(true), ReadOnlyRootFilesystem: new(true),
		Capabilities:   &v1.Capabilities{Drop: []v1.Capability{"ALL"}},
		SeccompProfile: &v1.SeccompProfile{Type: v1.SeccompProfileTypeRuntimeDefault},
	}
	gpu := n.container("gpu", idle)
	gpu.Resources.Limits = v1.ResourceList{"nvidia.com/gpu": resource.MustParse("1")}
	pod.Spec.Containers = append(pod.Spec.Containers, restricted, gpu)
	pod = n.Run(pod)
	execIn := func(container, script string) string {
		return strings.TrimSpace(n.Kubectl("exec", pod.Name, "--container="+container, "--", "sh", "-c", script))
	}

	expect.Equal(t, "the log", n.AwaitLogs(pod, "pid"), "pid 1 in /not/in/image\n")
	environ := n.exec(pod, `tr '\0' '|' </proc/1/environ`)
	expect.Contains(t, "the environment", environ, "ODD="+oddText+"|", "PS1=|", "HOSTNAME=specs|", "HOME=/")
	expect.Lacks(t, "the environment", environ, "APPTAINER", "SINGULARITY", "SLURM", "CUDA", "LD_LIBRARY_PATH")
	expect.Contains(t, "the GPU's environment", execIn("gpu", "env; nvidia-smi"),
		"the driver answers", "CUDA_VISIBLE_DEVICES=", "LD_LIBRARY_PATH=/.singularity.d/libs")
	expect.Equal(t, "the driver's files in another container", n.exec(pod, "grep -e nvidia -e singularity /proc/mounts; true"), "")
	expect.Equal(t, "root's chown", n.exec(pod, `chown -R 4321:8765 "/$ODD" && echo done`), "done")
	expect.Equal(t, "the other user", execIn("restricted", `
		id -u; id -g; stat -c %u:%g /odd/shared /proc/1/
		for path in /new /odd/new; do touch $path 2>&1; done
		grep CapBnd /proc/1/status; unshare -U true 2>/dev/null || echo filtered`),
		"4321\n8765\n4321:8765\n4321:8765\n"+
			"touch: /new: Read-only file system\ntouch: /odd/new: Read-only file system\nCapBnd:\t0000000000000000\nfiltered")
	for _, namespace := range []string{"net", "ipc", "uts"} {
		script := "readlink /proc/1/ns/" + namespace
		expect.Equal(t, "the other container's namespace", execIn("restricted", script), n.exec(pod, script))
	}

	// The exec may be killed with its container.
	harness.Execute(t, n.Command("exec", pod.Name, "--container=main", "--", "kill", "-USR1", "1"))
	expect.Equal(t, "what each run found", n.Notes("runs", 2), []string{"fresh", "fresh"})
}

func TestContainersEndTruly(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	pod := n.pod("ends", `echo last words >/dev/termination-log; sleep 600 & exit 42`)
	missing := n.container("missing", "")
	missing.Command = []string{"no-such-command"}
	onProc := n.container("on-proc", "true")
	onProc.VolumeMounts[0].MountPath = "/proc/sys"
	// The pod's limit is far off, so only the container's own can end this one.
	greedy := n.container("greedy", `exec awk 'BEGIN { s = "x"; while (length(s) < 100000000) s = s s; system("sleep 600") }'`)
	greedy.Resources.Limits = v1.ResourceList{v1.ResourceMemory: resource.MustParse("32Mi")}
	harness.MainOf(pod).Resources.Limits = v1.ResourceList{v1.ResourceMemory: resource.MustParse("1Gi")}
	pod.Spec.Containers = append(pod.Spec.Containers, missing, onProc, greedy)

	pod = n.Await(n.Create(pod), "finished", harness.Finished)
	for name, want := range map[string]struct{ ending, message string }{
		"main":    {"Error 42", "last words"},
		"missing": {"StartError 128", `"no-such-command": executable file not found`},
		"on-proc": {"StartError 128", "nothing can be mounted on / or in /proc"},
		"greedy":  {"OOMKilled 137", ""},
	} {
		state := harness.StatusOf(pod, name).State
		expect.Equal(t, "the end of "+name, harness.Ending(state), want.ending)
		expect.Contains(t, "the message of "+name, state.Terminated.Message, want.message)
		expect.Equal(t, "the log of "+name, n.Kubectl("logs", pod.Name, "--container="+name), "")
	}
}

func TestRootOfAContainerStaysInside(t *testing.T) {
	t.Parallel()
	// Many sites' Apptainer binds their file systems into every container.
	n := startNodeWithProgram(t, "apptainer", fmt.Sprintf(
		`APPTAINER_BIND=%s,/run/munge PATH=%s exec apptainer "$@"`, slurmsite.User().Home(), slurmsite.Path))
	pod := n.pod("confined", idle)
	main := harness.MainOf(pod)
	main.VolumeMounts = append(main.VolumeMounts, v1.VolumeMount{Name: "scratch", MountPath: "/read-only", ReadOnly: true})
	pod = n.Run(pod)

	expect.Equal(t, "the host's paths", n.exec(pod, fmt.Sprintf(
		`find %[1]s /run/munge -mindepth 1; ls -d /.singularity.d 2>/dev/null; grep -e %[1]s -e munge /proc/mounts; ls -d %s 2>/dev/null; cat /proc/keys`, slurmsite.User().Home(), n.shared)), "")
	expect.Equal(t, "writable mounts of the kernel's", n.exec(pod, `grep ' /\(sys\|proc/sys\)[ /]' /proc/mounts | grep ' rw,'; true`), "")
	expect.Equal(t, "an exec's descriptors", n.exec(pod, `exec ls /proc/self/fd`), "0\n1\n2\n3")
	expect.Lacks(t, "the main process's descriptors", n.exec(pod, `ls -l /proc/1/fd`), "socket:", "binary", "ns/")
	for _, process := range []string{"1", "self"} {
		expect.Contains(t, "the status of process "+process, n.exec(pod, "cat /proc/"+process+"/status"),
			"CapEff:\t00000000a80425fb", "CapBnd:\t00000000a80425fb", "CapAmb:\t0000000000000000", "NoNewPrivs:\t1", "Seccomp:\t2")
	}
	// A user namespace of the container's own gives it every capability, but not over these mounts.
	for _, prefix := range []string{"", "unshare -Urm "} {
		expect.Equal(t, "what "+prefix+"sh could undo", n.exec(pod, prefix+`sh -c '
			mount -o remount,bind,rw /read-only; touch /read-only/new && echo wrote
			umount /proc/keys && echo unmasked
			echo tried' 2>/dev/null`), "tried")
	}
}

func TestContainersTakeInputAndTerminals(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	pod := n.pod("streams", idle)
	piped := n.container("piped", harness.EchoScript)
	piped.Stdin, piped.StdinOnce = true, true
	terminal := n.container("terminal", harness.TerminalScript)
	terminal.Stdin, terminal.TTY = true, true
	probed := n.container("probed", idle)
	probed.ReadinessProbe = &v1.Probe{
		// The first try hangs, and must be gone for a later one to pass.
		ProbeHandler:  v1.ProbeHandler{Exec: harness.Hook(`[ -e /tried ] || { touch /tried; sleep 601; }; ! pgrep -xf 'sleep 601'`).Exec},
		PeriodSeconds: 1, TimeoutSeconds: 2,
	}
	pod.Spec.Containers = append(pod.Spec.Containers, piped, terminal, probed)
	pod = n.Run(pod)

	harness.Converse(t, n.Command("attach", "--stdin", pod.Name, "--container=piped"))
	shown := harness.UseTerminal(t, n.Command("attach", "--stdin", "--tty", pod.Name, "--container=terminal"))
	expect.Contains(t, "the terminal", shown, "on /dev/pts/0")
	harness.Converse(t, n.Command("exec", "--stdin", pod.Name, "--container=main", "--", "sh", "-c", harness.EchoScript))
	shown = harness.UseTerminal(t, n.Command("exec", "--stdin", "--tty", pod.Name, "--container=main", "--", "sh", "-c", harness.TerminalScript))
	expect.Contains(t, "the exec's terminal", shown, "on /dev/pts/")

	n.exec(pod, "echo from an exec >/proc/1/fd/1")
	expect.Contains(t, "the log", n.AwaitLogs(pod, "exec"), "from an exec")
	expect.Equal(t, "a failed exec", harness.Execute(t, n.Command("exec", pod.Name, "--container=main", "--", "sh", "-c", "exit 7")).Code, 7)
	expect.Contains(t, "an exec of nothing", harness.Execute(t, n.Command("exec", pod.Name, "--container=main", "--", "nothing")).Stderr,
		`"nothing": executable file not found`)
}

func TestRootFileSystemOutlastsASignalToEveryProcess(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	pod := n.Run(n.pod("signalled", `
		trap 'trap "" TERM; await signalled; echo saved >/state && cat /state && md5sum /bin/busybox && exit 3' TERM
		echo ready; idle`))
	n.AwaitLogs(pod, "ready")

	// Slurm does this where it tracks processes by their parents, or has SignalChildrenProcesses.
	pids := n.processes(pod)
	expect.Contains(t, "the job's processes", onNode(t, "ps", "-o", "comm=", "-p", strings.Join(pids, ",")), "squashfuse", "fuse-overlayfs")
	onNode(t, "kill", append([]string{"-TERM"}, pids...)...)
	n.Release("signalled")

	pod = n.Await(pod, "finished", harness.Finished)
	expect.Equal(t, "the end", harness.Ending(harness.StatusOf(pod, "main").State), "Error 3")
	expect.Contains(t, "the log", n.Logs(pod), "saved")
}

func TestImagesVolumesAndStopSignalAreAsUnderContainerd(t *testing.T) {
	t.Parallel()
	base, err := registry.Busybox()
	expect.NoError(t, err)
	data, err := registry.Files{"/data/seed": registry.Text("seed\n"), "/link": {Link: "data"}}.Gzip()
	expect.NoError(t, err)
	volumes := map[string]struct{}{"/link": {}, "/not/in/image": {}, "/": {}}
	image, err := registry.Image(registry.Config{User: "nobody", Volumes: volumes, StopSignal: "SIGNONE"}, base, data)
	expect.NoError(t, err)
	n := startNode(t)
	pod := n.pod("configured", idle)
	main := harness.MainOf(pod)
	main.Image, err = site.Registry.Push("configured:1", image)
	expect.NoError(t, err)
	main.SecurityContext = &v1.SecurityContext{ReadOnlyRootFilesystem: new(true)}
	pod = n.Run(pod)

	expect.Equal(t, "what could be written", n.exec(pod, `echo more >>/data/seed; cat /data/seed; touch /not/in/image/new /new 2>&1; true`),
		"seed\nmore\ntouch: /new: Read-only file system")
	expect.Contains(t, "the event", n.AwaitEvent(pod, "InvalidStopSignal").Message, "SIGNONE")
}

func TestContainerThatLosesItsRootFileSystemIsKilled(t *testing.T) {
	t.Parallel()
	// This wrapper stays above Apptainer, as a site's may.
	n := startNodeWithProgram(t, "apptainer", fmt.Sprintf(`PATH=%s apptainer "$@"; exit $?`, slurmsite.Path))
	pod := n.pod("rootless", "echo ready; read line")
	harness.MainOf(pod).Stdin = true
	pod = n.Run(pod)
	n.AwaitLogs(pod, "ready")

	for line := range strings.Lines(onNode(t, "ps", "-o", "pid=,comm=", "-p", strings.Join(n.processes(pod), ","))) {
		if strings.Contains(line, "squashfuse") {
			onNode(t, "kill", "-KILL", strings.Fields(line)[0])
		}
	}
	n.AwaitEvent(pod, "RootFileSystemLost")
	pod = n.Await(pod, "finished", harness.Finished)
	expect.Equal(t, "the exit code", harness.StatusOf(pod, "main").State.Terminated.ExitCode, 137)
}

// onNode runs a program on the compute node, as the agent's user.
func onNode(t *testing.T, program string, args ...string) string {
	t.Helper()
	return harness.Execute(t, site.CommandOnNode(t.Context(), slurmsite.User(), program, args...)).Stdout
}

// processes returns the PIDs of a pod's job.
func (n node) processes(pod *v1.Pod) (pids []string) {
	for line := range strings.Lines(onNode(n.T, "scontrol", "listpids", n.awaitJob(pod).id)) {
		if _, err := strconv.Atoi(strings.Fields(line)[0]); err == nil {
			pids = append(pids, strings.Fields(line)[0])
		}
	}
	return pids
}
