package slurm

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"os"
	"os/signal"
	"path/filepath"
	"regexp"
	"slices"
	"syscall"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/slurm/exports"
	"github.com/vkubelet/vkubelet/provider/slurm/images"
	"github.com/vkubelet/vkubelet/provider/slurm/spool"
)

const (
	trialUID       = "trial"
	trialContainer = "main"
	trialScratch   = "/scratch"

	trialCommandName = "slurm-trial"
	// These are the command's first arguments.
	trialWrite = "write"
	trialWait  = "wait"
	trialDial  = "dial"
)

// trialCommandLine runs this program in the trial's container. The image is empty,
// but whatever runs in a container is started by this program, as the launcher.
func trialCommandLine(args ...string) []string {
	return append([]string{"/proc/self/exe", trialCommandName}, args...)
}

// trialManifest is that of a pod which writes to its disks, and then waits.
func (s *Settings) trialManifest(ctx context.Context, node spool.Dir) (*spool.Manifest, error) {
	image, err := images.WriteEmpty(ctx, node.Images())
	if err != nil {
		return nil, err
	}
	manifest := &spool.Manifest{Revision: 1, Key: []byte(rand.Text()), Site: s.site(), PodIPToken: rand.Text(), Containers: map[string]spool.Container{}}
	if s.exports {
		manifest.Exports = &spool.Exports{}
	}
	container := func(name, action string) []v1.Container {
		spec := v1.Container{
			Name: name, Image: image.Name, Command: trialCommandLine(action),
			Resources:                v1.ResourceRequirements{Requests: v1.ResourceList{v1.ResourceCPU: resource.MustParse("1"), v1.ResourceMemory: resource.MustParse("128Mi")}},
			VolumeMounts:             []v1.VolumeMount{{Name: "scratch", MountPath: trialScratch}},
			TerminationMessagePath:   v1.TerminationMessagePathDefault,
			TerminationMessagePolicy: v1.TerminationMessageFallbackToLogsOnError,
		}
		manifest.Containers[name] = spool.Container{Image: image, Env: &provider.Env{Command: spec.Command, VolumeMounts: spec.VolumeMounts}}
		return []v1.Container{spec}
	}
	manifest.Pod = &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: "vkubelet", Name: "trial", UID: trialUID},
		Spec: v1.PodSpec{
			InitContainers:                container("init", trialWrite),
			Containers:                    container(trialContainer, trialWait),
			Volumes:                       []v1.Volume{{Name: "scratch", VolumeSource: v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}}}},
			RestartPolicy:                 v1.RestartPolicyNever,
			DNSPolicy:                     v1.DNSDefault,
			TerminationGracePeriodSeconds: new(int64(1)),
		},
	}
	return manifest, nil
}

// trialProblem says why the trial's pod does not run, or is empty if it still may.
func trialProblem(report *spool.Report) string {
	if report.Message != "" {
		return report.Message
	}
	for _, c := range slices.Concat(report.Status.InitContainers, report.Status.Containers) {
		if exit := c.State.Terminated; exit != nil && exit.ExitCode != 0 {
			return cmp.Or(exit.Message, fmt.Sprintf("the container exited with code %d", exit.ExitCode))
		}
	}
	// The supervisor would try again for as long as the job lasts.
	if i := slices.IndexFunc(report.Events, func(event spool.Event) bool {
		return event.Warning && event.Reason != "DNSConfigForming" && event.Reason != exports.ReasonUnreachable
	}); i >= 0 {
		return report.Events[i].Message
	}
	return ""
}

// fixForContainer names what the words of the job, or of Apptainer, point to.
func fixForContainer(problem string) provider.Fix {
	says := func(pattern string) bool { return regexp.MustCompile("(?i)" + pattern).MatchString(problem) }
	switch {
	case says(`network of its own`):
		return "put pasta or slirp4netns in a folder on PATH that the compute nodes have; where they allow no network namespace or tap device, set VKUBELET_SLURM_NETWORK=host"
	case says(`user namespace`):
		return "ask the site's administrators to allow unprivileged user namespaces on the compute nodes"
	case says(`has no \w+ on the agent's PATH`):
		return "add a folder to PATH in which the compute nodes have it"
	case says(`fuse`):
		return "ask the site's administrators to open /dev/fuse to users on the compute nodes, and for an Apptainer that has squashfuse and fuse-overlayfs"
	case says(`scratch|no space|read-only`):
		return "set VKUBELET_SLURM_SCRATCH_DIR to a local folder of the compute nodes that you can write to"
	}
	return "see that `srun apptainer exec --userns IMAGE true` works, with this PATH"
}

// trialCommand is the program in the trial's containers.
func trialCommand() provider.Command {
	return provider.Command{Name: trialCommandName, Run: func(args []string, _ func() (string, error)) int {
		var err error
		switch {
		case slices.Equal(args, []string{trialWrite}):
			err = errors.Join(os.WriteFile("/trial", []byte("trial"), 0o600), os.WriteFile(filepath.Join(trialScratch, "trial"), []byte("trial"), 0o600))
		case slices.Equal(args, []string{trialWait}):
			ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
			defer stop()
			<-ctx.Done()
		case len(args) > 1 && args[0] == trialDial:
			err = dialAny(args[1:])
		default:
			err = errors.New("only doctor --trial runs this command")
		}
		if err != nil {
			fmt.Fprintln(os.Stderr, err)
			return 1
		}
		return 0
	}}
}

// dialAny succeeds as soon as one of the addresses answers.
func dialAny(addresses []string) error {
	results := make(chan error, len(addresses))
	for _, address := range addresses {
		go func() {
			conn, err := net.DialTimeout("tcp", address, 10*time.Second)
			if err == nil {
				conn.Close()
			}
			results <- err
		}()
	}
	var problems []error
	for range addresses {
		err := <-results
		if err == nil {
			return nil
		}
		problems = append(problems, err)
	}
	return errors.Join(problems...)
}
