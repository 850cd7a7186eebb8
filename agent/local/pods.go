package local

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/spf13/pflag"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
)

func podsCommand() Command {
	return Command{
		Name: "pods", Summary: "list this node's pods", usage: "[NAME...] [flags]", takesPod: true,
		details: "It asks the agent on this host, and needs no API server. Why a pod is held back, or cannot start, follows the table.",
		define: func(flags *pflag.FlagSet) action {
			a := new(podsAction)
			flags.StringVarP(&a.namespace, "namespace", "n", "", "list this namespace only")
			flags.BoolVarP(&a.allNamespaces, "all-namespaces", "A", false, "list every namespace, as is done with no -n")
			flags.StringVarP(&a.selector, "selector", "l", "", "list the pods with these labels, such as app=web,tier!=cache")
			a.define(flags)
			return a
		},
	}
}

type podsAction struct {
	output
	namespace, selector string
	allNamespaces       bool
}

// listPods returns the pods of a namespace, or of all if it is empty, in kubectl's order.
func (s *Session) listPods(ctx context.Context, namespace string) ([]v1.Pod, error) {
	list, err := call[v1.PodList](ctx, s, http.MethodGet, agentURL("/pods", nil), promptTimeout)
	pods := slices.DeleteFunc(list.Items, func(pod v1.Pod) bool { return namespace != "" && pod.Namespace != namespace })
	slices.SortFunc(pods, func(a, b v1.Pod) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name))
	})
	return pods, err
}

func (a *podsAction) run(ctx context.Context, s *Session, names []string) error {
	selector, err := labels.Parse(a.selector)
	if err != nil {
		return usagef("invalid selector %q: %w", a.selector, err)
	}
	if len(names) > 0 && a.selector != "" {
		return usagef("give names or a selector, not both")
	}
	if a.allNamespaces {
		a.namespace = ""
	}
	all, err := s.listPods(ctx, a.namespace)
	if err != nil {
		return err
	}

	pods := []v1.Pod{}
	for _, pod := range all {
		if len(names) == 0 && selector.Matches(labels.Set(pod.Labels)) {
			pods = append(pods, pod)
		}
	}
	missing := s.tryEach(names, func(name string) error {
		found, err := podsNamed(all, a.namespace, name)
		pods = append(pods, found...)
		return err
	})
	switch {
	case len(pods) == 0 && missing != nil:
	case a.isDocument():
		err = a.writePods(s, pods, len(names) == 1)
	case len(pods) > 0:
		err = a.writePodTable(s, pods)
	case a.format == formatName:
	case a.namespace != "":
		fmt.Fprintf(s.Stderr, "No resources found in %s namespace.\n", a.namespace)
	default:
		fmt.Fprintln(s.Stderr, "No resources found")
	}
	return cmp.Or(err, missing)
}

// writePods gives a List, but for a pod that was asked for alone.
func (a *podsAction) writePods(s *Session, pods []v1.Pod, alone bool) error {
	for i := range pods {
		pods[i].TypeMeta = metav1.TypeMeta{APIVersion: "v1", Kind: "Pod"}
		pods[i].ManagedFields = nil
	}
	if alone && len(pods) == 1 {
		return writeDocument(s.Stdout, a.format, pods[0])
	}
	return writeDocument(s.Stdout, a.format, v1.PodList{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "List"}, Items: pods})
}

func (a *podsAction) writePodTable(s *Session, pods []v1.Pod) error {
	header := []string{"NAMESPACE", "NAME", "READY", "STATUS", "RESTARTS", "AGE", "IP", "NODE", "NOMINATED NODE", "READINESS GATES"}
	first, end := 0, slices.Index(header, "IP")
	if a.namespace != "" {
		first = 1
	}
	if a.format == formatWide {
		end = len(header)
	}
	var rows [][]string
	now := time.Now()
	for _, pod := range pods {
		if a.format == formatName {
			rows = append(rows, []string{"pod/" + pod.Name})
		} else {
			rows = append(rows, podRow(&pod, now)[first:end])
		}
	}
	if err := a.writeTable(s.Stdout, header[first:end], rows); err != nil || a.format == formatName {
		return err
	}

	// There is no describe command to look this up with. Standard error keeps it from scripts.
	writeExplanations(s.Stderr, pods)
	return nil
}

// writeExplanations gives each only once, as most of an offline node's pods may wait for the same reason.
func writeExplanations(w io.Writer, pods []v1.Pod) {
	var explanations []string
	names := map[string][]string{}
	for _, pod := range pods {
		why := explain(&pod.Status)
		if why == "" {
			continue
		}
		if names[why] == nil {
			explanations = append(explanations, why)
		}
		names[why] = append(names[why], pod.Namespace+"/"+pod.Name)
	}
	if len(explanations) > 0 {
		fmt.Fprintln(w)
	}
	for _, why := range explanations {
		fmt.Fprintf(w, "%s: %s\n", strings.Join(names[why], ", "), printable(why))
	}
}

// explain says why a pod is held back, was refused or cannot start, if its status does.
func explain(status *v1.PodStatus) string {
	if status.Message != "" {
		return status.Message
	}
	for _, c := range slices.Concat(status.InitContainerStatuses, status.ContainerStatuses) {
		if why := whyNotStarted(c); why != "" {
			return fmt.Sprintf("container %s: %s", c.Name, why)
		}
	}
	return ""
}

func whyNotStarted(c v1.ContainerStatus) string {
	exit := c.State.Terminated
	if waiting := c.State.Waiting; waiting != nil {
		if waiting.Reason != "CrashLoopBackOff" {
			return waiting.Message
		}
		// The message of a crash loop adds nothing to the table.
		exit = c.LastTerminationState.Terminated
	}
	// A command that could not be executed leaves no log to look in.
	if exit != nil && exit.Reason == "StartError" {
		return exit.Message
	}
	return ""
}

func (a *podsAction) suggest(ctx context.Context, s *Session, flag string, args []string) []string {
	switch flag {
	case "":
		return without(s.podNames(ctx, a.namespace), args)
	case "namespace":
		return s.namespaces(ctx)
	case "output":
		return formats()
	}
	return nil
}

// podNames and namespaces are for completion, which reports no errors.
func (s *Session) podNames(ctx context.Context, namespace string) (names []string) {
	pods, _ := s.listPods(ctx, namespace)
	for _, pod := range pods {
		names = append(names, pod.Name)
	}
	return names
}

func (s *Session) namespaces(ctx context.Context) (names []string) {
	pods, _ := s.listPods(ctx, "")
	for _, pod := range pods {
		names = append(names, pod.Namespace)
	}
	return names
}
