package soak

import (
	"fmt"
	"os"
	"path/filepath"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/vkubelet/vkubelet/e2e/harness"
)

// manifests is the node's folder of static pods.
func (n *node) manifests() string { return filepath.Join(n.Dir, "manifests") }

func (s *story) manifest() string { return filepath.Join(s.manifests(), s.name+".yaml") }

// staticPod adds a manifest, changes it and removes it. At times the mirror pod is deleted too, which must stop nothing.
func (s *story) staticPod() {
	for range 2 {
		s.writeManifest()
		s.awaitMirror()
		if s.oneIn(3) {
			s.deletePods(true)
		}
		time.Sleep(upTo(s.random, 1500*time.Millisecond))
	}
	s.removeManifest()
}

// staticBook is the name under which the latest version of the static pod keeps its books.
func (s *story) staticBook() string { return fmt.Sprint(s.name, "-v", s.revision) }

// writeManifest writes the next version in place, as some editors do.
func (s *story) writeManifest() {
	s.revision++
	s.configured = false // A static pod may name no ConfigMap.
	template := s.freshTemplate(v1.RestartPolicyAlways, behaviour{ticks: forever}, false)
	pod := &v1.Pod{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Pod"}, ObjectMeta: template.ObjectMeta, Spec: template.Spec}
	pod.Name = s.name
	pod.Namespace = s.Name
	pod.Spec.NodeName = ""
	for _, list := range [][]v1.Container{pod.Spec.InitContainers, pod.Spec.Containers} {
		for i := range list {
			setEnv(&list[i], "POD", s.staticBook())
		}
	}
	s.step("write its manifest", func() error {
		text, err := yaml.Marshal(pod)
		if err != nil {
			return err
		}
		return os.WriteFile(s.manifest(), text, 0o600)
	})
}

// awaitMirror waits for the latest version to run, and for the API server to show that.
func (s *story) awaitMirror() {
	s.awaitRuns(s.staticBook(), "run", func(runs []run) bool { return len(runs) > 0 })
	s.await(1, "show as running", func(pod *v1.Pod) bool {
		return pod.Labels[stepLabel] == fmt.Sprint(s.revision) && harness.Running(mainName)(pod)
	})
	if !s.stuck {
		s.staticVersions.Add(1)
	}
}

func (s *story) removeManifest() {
	if err := os.RemoveAll(s.manifest()); err != nil {
		s.T.Error(err)
	}
}

// awaitRuns needs no API server.
func (s *story) awaitRuns(pod, what string, condition func([]run) bool) {
	s.step("see "+pod+" "+what, func() error {
		if runs := s.runsOf(pod); !condition(runs) {
			return lazily(func() string { return fmt.Sprintf("its runs are %+v:\n%s", runs, s.describeStory()) })
		}
		return nil
	})
}
