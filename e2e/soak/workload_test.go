package soak

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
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
trap 'stopped=$OBEYS; echo signalled >>"$book"' TERM
run=0
while [ -e "$SCRATCH/${POD}_${NAME}_$run" ]; do run=$((run+1)); done
book="$SCRATCH/${POD}_${NAME}_$run"
echo "start $POLICY" >>"$book"
[ -e "$SCRATCH/offline" ] && echo offline >>"$book"
if [ -n "$CONFIG" ]; then
	file="$CONTAINER_SANDBOX_MOUNT_POINT/config/story"
	[ "$(cat "$file" || cat "$file")" = "$CONFIG" ] || [ -n "$stopped" ] || echo misconfigured >>"$book"
fi
[ -n "$SERVES" ] && httpd -h /
line=0 tick=0
flood() { [ -n "$NOISY" ] && [ -e "$SCRATCH/flood" ] && yes "$POD floods its log with the same line" | head -n 100000; }
say() { for _ in 1 2 3 4 5; do line=$((line+1)); echo "$run $line"; done; }
while [ -z "$stopped" ] && [ $tick != $TICKS ]; do say; flood || sleep 0.1; tick=$((tick+1)); done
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
	// healthyLabel marks a pod whose probes always succeed.
	healthyLabel = "healthy"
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

// setEnv replaces a variable that container has given.
func setEnv(c *v1.Container, name, value string) {
	i := slices.IndexFunc(c.Env, func(variable v1.EnvVar) bool { return variable.Name == name })
	c.Env[i] = v1.EnvVar{Name: name, Value: value}
}

// template runs main, at times after an init container. Half of the pods may come back offline.
func (s *story) template(policy v1.RestartPolicy, main behaviour) v1.PodTemplateSpec {
	main.ignoresTerm = s.oneIn(8)
	pod := &v1.Pod{Spec: v1.PodSpec{
		NodeName: s.Name, RestartPolicy: policy, TerminationGracePeriodSeconds: new(int64(2)),
		Containers: []v1.Container{s.container(mainName, policy, main)},
	}}
	if s.oneIn(3) {
		pod.Spec.InitContainers = []v1.Container{s.container(initName, policy, behaviour{ticks: s.random.IntN(3), failures: s.random.IntN(5) / 4})}
	}
	if s.oneIn(2) {
		pod.Spec.Tolerations = []v1.Toleration{stayWhileUnreachable()}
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
	// powerCut says that this was the container's latest run when the power went.
	powerCut bool
	// offline says that it began between an offline boot and the reconnection.
	offline bool
	// signalled says that it got SIGTERM, whether or not it obeyed.
	signalled bool
}

// book is the file that a run keeps.
type book struct {
	pod, container string
	number         int
}

func (b book) name() string { return fmt.Sprint(b.pod, "_", b.container, "_", b.number) }

func (n *node) books() (books []book, err error) {
	paths, err := filepath.Glob(n.Scratch("*_*_*"))
	for _, path := range paths {
		var b book
		if _, err := fmt.Sscan(strings.ReplaceAll(filepath.Base(path), "_", " "), &b.pod, &b.container, &b.number); err != nil {
			return nil, fmt.Errorf("the name of %s: %w", path, err)
		}
		books = append(books, b)
	}
	return books, err
}

const powerCutLine = "power cut\n"

// notePowerCut adds a line to the book of each container's latest run. Nothing may be running.
func (n *node) notePowerCut() error {
	books, err := n.books()
	for _, b := range books {
		if !slices.Contains(books, book{b.pod, b.container, b.number + 1}) {
			text, readErr := os.ReadFile(n.Scratch(b.name()))
			err = errors.Join(err, readErr, os.WriteFile(n.Scratch(b.name()), append(text, powerCutLine...), 0))
		}
	}
	return err
}

// runsOf returns what the runs of a pod's main container have recorded so far.
func (n *node) runsOf(pod string) (runs []run) {
	for {
		text, err := os.ReadFile(n.Scratch(book{pod, mainName, len(runs)}.name()))
		if err != nil {
			return runs
		}
		runs = append(runs, parseRun(string(text)))
	}
}

// collectRuns removes the books, and returns the runs of each pod's containers.
func (n *node) collectRuns() (map[string]map[string][]run, error) {
	books, err := n.books()
	if err != nil {
		return nil, err
	}
	pods := map[string]map[string][]run{}
	for _, b := range books {
		text, err := os.ReadFile(n.Scratch(b.name()))
		if err != nil {
			return nil, err
		}
		if pods[b.pod] == nil {
			pods[b.pod] = map[string][]run{}
		}
		runs := pods[b.pod][b.container]
		runs = append(runs, make([]run, max(0, b.number+1-len(runs)))...)
		runs[b.number], pods[b.pod][b.container] = parseRun(string(text)), runs
		if err := os.Remove(n.Scratch(b.name())); err != nil {
			return nil, err
		}
	}
	return pods, nil
}

func (r *run) note(line string) {
	switch line {
	case powerCutLine:
		r.powerCut = true
	case "offline\n":
		r.offline = true
	case "signalled\n":
		r.signalled = true
	default:
		r.misconfigured = true
	}
}

func parseRun(text string) (r run) {
	for line := range strings.Lines(text) {
		if _, err := fmt.Sscanf(line, "start %s", &r.policy); err == nil {
			r.starts++
		} else if _, err := fmt.Sscanf(line, "end %d %d", &r.code, &r.lines); err == nil {
			r.ended = true
		} else {
			r.note(line)
		}
	}
	return r
}
