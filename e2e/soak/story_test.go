package soak

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/registry"
)

// story is the life of one Job, Deployment or pod, from its creation until its pods are gone.
type story struct {
	*node
	ctx    context.Context
	name   string
	random *rand.Rand

	image      string
	configured bool
	revision   int
	// stuck is set by the first step that could not be done, and the rest are left out.
	stuck bool
}

func (n *node) newStory(ctx context.Context, name string, random *rand.Rand) *story {
	return &story{node: n, ctx: ctx, name: name, random: random, image: "none"}
}

func (n *node) tell(ctx context.Context, name string, random *rand.Rand, plot func(*story)) {
	s := n.newStory(ctx, name, random)
	if s.oneIn(2) {
		s.configure()
	}
	plot(s)
	s.end()
}

// configure gives the story's pods a ConfigMap.
func (s *story) configure() {
	s.configured = true
	s.call("create its ConfigMap", func() error {
		_, err := s.Admin.CoreV1().ConfigMaps(s.Name).Create(s.ctx, s.configMap(), metav1.CreateOptions{})
		return err
	})
}

func (s *story) end() {
	s.step("see its pods go", func() error { return s.noPods(s.ctx, s.selector()) })
}

func (n *node) noPods(ctx context.Context, selector metav1.ListOptions) error {
	left, err := n.Pods.List(ctx, selector)
	if err == nil && len(left.Items) > 0 {
		return lazily(func() string { return "pod " + left.Items[0].Name + " stays:\n" + n.describe(&left.Items[0]) })
	}
	return err
}

func (s *story) firstJob() {
	s.runJob(1, s.freshTemplate(v1.RestartPolicyNever, behaviour{}, true), false)
}

func (s *story) job() {
	policy, main := v1.RestartPolicyNever, behaviour{ticks: s.random.IntN(2) * s.random.IntN(25), failures: s.random.IntN(2)}
	if s.oneIn(3) {
		policy, main = v1.RestartPolicyOnFailure, behaviour{ticks: s.random.IntN(8), failures: s.random.IntN(3)}
	}
	s.runJob(1+s.random.Int32N(2), s.freshTemplate(policy, main, s.oneIn(3)), s.oneIn(4))
}

func (s *story) runJob(pods int32, template v1.PodTemplateSpec, abort bool) {
	jobs := s.Admin.BatchV1().Jobs(s.Name)
	s.call("create its Job", func() error {
		_, err := jobs.Create(s.ctx, &batchv1.Job{
			ObjectMeta: harness.Named(s.name),
			Spec:       batchv1.JobSpec{Parallelism: &pods, Completions: &pods, BackoffLimit: new(int32(forever)), Template: template},
		}, metav1.CreateOptions{})
		return err
	})
	if abort {
		time.Sleep(upTo(s.random, time.Second))
	} else {
		s.await(pods, "finish", harness.Finished)
		s.readLogs()
	}
	if s.oneIn(3) {
		s.deletePods(true)
	}
	s.call("delete its Job", func() error { return jobs.Delete(s.ctx, s.name, inBackground()) })
}

func (s *story) deployment() {
	deployments := s.Admin.AppsV1().Deployments(s.Name)
	main := behaviour{ticks: forever}
	if s.oneIn(3) {
		main = behaviour{ticks: 2 + s.random.IntN(10), failures: s.random.IntN(4)}
	}
	d := &appsv1.Deployment{ObjectMeta: harness.Named(s.name), Spec: appsv1.DeploymentSpec{
		Replicas: new(1 + s.random.Int32N(2)),
		Selector: &metav1.LabelSelector{MatchLabels: map[string]string{storyLabel: s.name}},
		Template: s.freshTemplate(v1.RestartPolicyAlways, main, s.oneIn(3)),
		// A pod that keeps exiting may never be Ready.
		Strategy: appsv1.DeploymentStrategy{RollingUpdate: &appsv1.RollingUpdateDeployment{MaxUnavailable: new(intstr.FromString("100%"))}},
	}}
	if main.ticks == forever && s.oneIn(2) {
		s.addProbes(&d.Spec.Template, s.oneIn(2))
	}
	s.call("create its Deployment", func() error {
		_, err := deployments.Create(s.ctx, d, metav1.CreateOptions{})
		return err
	})
	settle := func() {
		s.await(*d.Spec.Replicas, "start", func(pod *v1.Pod) bool {
			return pod.DeletionTimestamp == nil && pod.Labels[stepLabel] == fmt.Sprint(s.revision) && harness.StatusOf(pod, mainName).ContainerID != ""
		})
		time.Sleep(upTo(s.random, 1500*time.Millisecond))
		s.readLogs()
	}
	settle()
	switch s.random.IntN(4) {
	case 0:
		d.Spec.Replicas = new(3 - *d.Spec.Replicas)
	case 1:
		s.revision++
		d.Spec.Template = s.freshTemplate(v1.RestartPolicyAlways, main, true)
	default:
		s.deletePods(s.oneIn(2))
	}
	s.call("update its Deployment", func() error {
		_, err := deployments.Update(s.ctx, d, metav1.UpdateOptions{})
		return err
	})
	if s.configured {
		s.call("update its ConfigMap", func() error {
			changed := s.configMap()
			changed.Data["more"] = "text"
			_, err := s.Admin.CoreV1().ConfigMaps(s.Name).Update(s.ctx, changed, metav1.UpdateOptions{})
			return err
		})
	}
	settle()
	s.call("delete its Deployment", func() error { return deployments.Delete(s.ctx, s.name, inBackground()) })
}

// freshTemplate has an image with a layer that must be pulled, if pull is set.
func (s *story) freshTemplate(policy v1.RestartPolicy, main behaviour, pull bool) v1.PodTemplateSpec {
	if s.provider == containerProvider {
		tag := "first-0"
		if pull {
			tag = fmt.Sprint(s.name, "-", s.revision)
			s.step("push its image", func() error { return s.push(tag) })
		}
		s.image = s.registry.Address + "/soak:" + tag
	}
	return s.template(policy, main)
}

func (s *story) push(tag string) error {
	top, err := registry.Files{"/tag": registry.Text(tag)}.Gzip()
	if err != nil {
		return err
	}
	image, err := registry.Image(registry.Config{}, s.base, top)
	if err != nil {
		return err
	}
	_, err = setup.registry.Push("soak:"+tag, image)
	return err
}

func (s *story) configMap() *v1.ConfigMap {
	return &v1.ConfigMap{ObjectMeta: harness.Named(s.name), Data: map[string]string{"story": s.name}}
}

// createPod gives the pod the story's name.
func (s *story) createPod(pod *v1.Pod) {
	pod.Name = s.name
	s.call("create its pod", func() error {
		_, err := s.Pods.Create(s.ctx, pod, metav1.CreateOptions{})
		return err
	})
}

func (s *story) deletePods(force bool) {
	var options metav1.DeleteOptions
	if force {
		options.GracePeriodSeconds = new(int64(0))
	}
	s.call("delete its pods", func() error { return s.Pods.DeleteCollection(s.ctx, options, s.selector()) })
}

func (s *story) await(count int32, what string, condition func(*v1.Pod) bool) {
	s.step("see its pods "+what, func() error {
		pods := s.livePods(s.name)
		behind := slices.DeleteFunc(slices.Clone(pods), condition)
		switch {
		case len(pods)-len(behind) >= int(count):
			return nil
		case len(behind) == 0:
			return fmt.Errorf("it has %d of %d", len(pods), count)
		default:
			return lazily(func() string { return "pod " + behind[0].Name + " is behind:\n" + s.describe(behind[0]) })
		}
	})
}

// step tries until it succeeds, or the round has been calm for too long.
func (s *story) step(what string, try func() error) {
	if s.stuck {
		return
	}
	var last error
	if retry(s.ctx, func() error {
		err := try()
		if last == nil || s.ctx.Err() == nil {
			last = err
		}
		return err
	}) != nil {
		s.stuck = true
		s.violate("%s could not %s: %v", s.name, what, last)
	}
}

// call is a step whose earlier try may have gone through unanswered.
func (s *story) call(what string, try func() error) {
	s.step(what, func() error {
		if err := try(); !apierrors.IsAlreadyExists(err) && !apierrors.IsNotFound(err) {
			return err
		}
		return nil
	})
}

func (s *story) oneIn(n int) bool { return s.random.IntN(n) == 0 }

func (s *story) selector() metav1.ListOptions {
	return metav1.ListOptions{LabelSelector: storyLabel + "=" + s.name}
}

func inBackground() metav1.DeleteOptions {
	return metav1.DeleteOptions{PropagationPolicy: new(metav1.DeletePropagationBackground)}
}

// lazily is an error whose text is costly, and seldom read.
type lazily func() string

func (l lazily) Error() string { return l() }
