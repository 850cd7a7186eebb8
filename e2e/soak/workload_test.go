package soak

import (
	"fmt"
	"os"
	"strings"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/e2e/harness"
)

// script is every container's. Each run keeps a file of its own in the scratch folder,
// and prints numbered lines up to the moment that it exits. No two failures in a row
// have the same exit code.
const script = `
exec 2>/dev/null
trap 'stopped=$OBEYS' TERM
run=0
while [ -e "$SCRATCH/${POD}_${NAME}_$run" ]; do run=$((run+1)); done
book="$SCRATCH/${POD}_${NAME}_$run"
echo "start $POLICY" >>"$book"
if [ -n "$CONFIG" ]; then
	file="$CONTAINER_SANDBOX_MOUNT_POINT/config/story"
	[ "$(cat "$file" || cat "$file")" = "$CONFIG" ] || [ -n "$stopped" ] || echo misconfigured >>"$book"
fi
line=0 tick=0
say() { for _ in 1 2 3 4 5; do line=$((line+1)); echo "$run $line"; done; }
while [ -z "$stopped" ] && [ $tick != $TICKS ]; do say; sleep 0.1; tick=$((tick+1)); done
say
code=0
[ $run -lt $FAILURES ] && code=$((10 + (SALT+run) % 100))
[ -n "$stopped" ] && code=7
echo "end $code $line" >>"$book"
exit $code
`

const (
	// stoppedCode is the script's exit code after SIGTERM.
	stoppedCode = 7
	forever     = 1 << 30
	initName    = "init"
	mainName    = "main"
	storyLabel  = "story"
	stepLabel   = "step"
)

// behaviour is what a container does: each run lasts for ticks, and the first few fail.
type behaviour struct {
	ticks, failures int
	ignoresTerm     bool
}

func (s *story) container(name string, policy v1.RestartPolicy, b behaviour) v1.Container {
	c := s.Container(name, script)
	obeys := "yes"
	if b.ignoresTerm {
		obeys = ""
	}
	c.Env = append(c.Env,
		v1.EnvVar{Name: "POD", ValueFrom: &v1.EnvVarSource{FieldRef: &v1.ObjectFieldSelector{FieldPath: "metadata.name"}}},
		v1.EnvVar{Name: "NAME", Value: name},
		v1.EnvVar{Name: "POLICY", Value: string(policy)},
		v1.EnvVar{Name: "OBEYS", Value: obeys},
		v1.EnvVar{Name: "TICKS", Value: fmt.Sprint(b.ticks)},
		v1.EnvVar{Name: "FAILURES", Value: fmt.Sprint(b.failures)},
		v1.EnvVar{Name: "SALT", Value: fmt.Sprint(s.random.IntN(100))},
	)
	if s.configured {
		c.Env = append(c.Env, v1.EnvVar{Name: "CONFIG", Value: s.name})
	}
	c.Image = s.image
	return c
}

// template runs main, at times after an init container.
func (s *story) template(policy v1.RestartPolicy, main behaviour) v1.PodTemplateSpec {
	main.ignoresTerm = s.oneIn(8)
	pod := &v1.Pod{Spec: v1.PodSpec{
		NodeName: s.Name, RestartPolicy: policy, TerminationGracePeriodSeconds: new(int64(2)),
		Containers: []v1.Container{s.container(mainName, policy, main)},
	}}
	if s.oneIn(3) {
		pod.Spec.InitContainers = []v1.Container{s.container(initName, policy, behaviour{ticks: s.random.IntN(3), failures: s.random.IntN(5) / 4})}
	}
	if s.configured {
		harness.Mount(pod, "config", harness.ConfigMapVolume(s.name))
	}
	if s.provider == containerProvider {
		pod.Spec.Volumes = append(pod.Spec.Volumes,
			v1.Volume{Name: "scratch", VolumeSource: v1.VolumeSource{HostPath: &v1.HostPathVolumeSource{Path: s.Scratch("")}}})
		for _, list := range [][]v1.Container{pod.Spec.InitContainers, pod.Spec.Containers} {
			for i := range list {
				list[i].VolumeMounts = append(list[i].VolumeMounts, v1.VolumeMount{Name: "scratch", MountPath: s.Scratch("")})
			}
		}
	}
	labels := map[string]string{storyLabel: s.name, stepLabel: fmt.Sprint(s.revision)}
	return v1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: labels}, Spec: pod.Spec}
}

// run is what one life of a container recorded of itself.
type run struct {
	starts        int
	policy        v1.RestartPolicy
	misconfigured bool
	ended         bool
	code, lines   int
}

// collectRuns empties the scratch folder, and returns the runs of each pod's containers.
func (n *node) collectRuns() (map[string]map[string][]run, error) {
	entries, err := os.ReadDir(n.Scratch(""))
	if err != nil {
		return nil, err
	}
	pods := map[string]map[string][]run{}
	for _, entry := range entries {
		var pod, container string
		var number int
		if _, err := fmt.Sscan(strings.ReplaceAll(entry.Name(), "_", " "), &pod, &container, &number); err != nil {
			return nil, fmt.Errorf("the name of %s: %w", entry.Name(), err)
		}
		text, err := os.ReadFile(n.Scratch(entry.Name()))
		if err != nil {
			return nil, err
		}
		if pods[pod] == nil {
			pods[pod] = map[string][]run{}
		}
		runs := pods[pod][container]
		runs = append(runs, make([]run, max(0, number+1-len(runs)))...)
		runs[number], pods[pod][container] = parseRun(string(text)), runs
		if err := os.Remove(n.Scratch(entry.Name())); err != nil {
			return nil, err
		}
	}
	return pods, nil
}

func parseRun(text string) (r run) {
	for line := range strings.Lines(text) {
		if _, err := fmt.Sscanf(line, "start %s", &r.policy); err == nil {
			r.starts++
		} else if _, err := fmt.Sscanf(line, "end %d %d", &r.code, &r.lines); err == nil {
			r.ended = true
		} else {
			r.misconfigured = true
		}
	}
	return r
}
