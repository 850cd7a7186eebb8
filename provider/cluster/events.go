package cluster

import (
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/provider"
)

// eventFields leaves out the events that the home scheduler and the agent record themselves.
const eventFields = "reason!=Scheduled,reason!=DeadlineExceeded,reason!=ResizeCompleted"

// seenEvent is what a watch keeps of an event, for the hour that the server does.
type seenEvent struct {
	metav1.ObjectMeta
	// content is nil once it has been handled. cluster.mu guards it.
	content *v1.Event
}

func summarizeEvent(event *v1.Event) *seenEvent {
	return &seenEvent{ObjectMeta: identityOf(event), content: withoutManagedFields(event)}
}

// sawEvent passes on a remote event, unless it is history. It needs the lock.
func (c *cluster) sawEvent(seen *seenEvent, what change) {
	event := seen.content
	seen.content = nil
	if event == nil || what == deleted {
		return
	}
	switch r := c.byRemote[event.InvolvedObject.UID]; {
	case what == listed && !lastOccurred(event).After(c.heardUntil), awaitsHosts(event.Message):
	case event.InvolvedObject.Kind == "Service":
		if event.Type == v1.EventTypeWarning {
			c.sawServiceEvent(event)
		}
	case r != nil && r.home.Name != "":
		c.host.Observer.Event(homeEvent(event, r.home))
	}
}

func lastOccurred(event *v1.Event) time.Time {
	switch {
	case event.Series != nil:
		return event.Series.LastObservedTime.Time
	case event.LastTimestamp.IsZero():
		return event.EventTime.Time
	}
	return event.LastTimestamp.Time
}

// homeEvent words a remote event in the names that the pod's author knows.
func homeEvent(event *v1.Event, home *v1.Pod) provider.Event {
	names := []string{podName(home.Name, home.UID), home.Name}
	if remote := event.InvolvedObject.Namespace; remote != "" {
		names = append(names, remote, home.Namespace)
	}
	for _, ref := range referencesOf(&home.Spec) {
		names = append(names, mirrorName(*ref.name), *ref.name)
	}
	_, container, _ := strings.Cut(strings.TrimSuffix(event.InvolvedObject.FieldPath, "}"), "{")
	return provider.Event{
		Pod: home, Container: container, Warning: event.Type == v1.EventTypeWarning,
		Reason: event.Reason, Message: strings.NewReplacer(names...).Replace(event.Message),
	}
}
