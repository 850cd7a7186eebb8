package cluster

import (
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/cluster/remoteapi"
)

// eventFields leaves out the events that the home scheduler and the agent record themselves.
const eventFields = "reason!=Scheduled,reason!=DeadlineExceeded,reason!=ResizeCompleted"

// cachedEvent is what a watch keeps of an event, for the hour that the server does.
type cachedEvent struct {
	metav1.ObjectMeta
	// content is dropped once it has been handled, to save memory. cluster.mu guards it.
	content *v1.Event
}

func trimEvent(event *v1.Event) *cachedEvent {
	return &cachedEvent{ObjectMeta: remoteapi.Identity(event), content: remoteapi.WithoutManagedFields(event)}
}

// observeEventLocked passes on a remote event, unless an earlier watch has done so.
func (c *cluster) observeEventLocked(cached *cachedEvent, change remoteapi.Change) {
	event := cached.content
	cached.content = nil
	if event == nil || change == remoteapi.Deleted {
		return
	}
	switch p := c.podsByRemoteUID[event.InvolvedObject.UID]; {
	case change == remoteapi.Listed && !lastOccurred(event).After(c.eventsSeenUntil), awaitsHosts(event.Message):
	case event.InvolvedObject.Kind == "Service" && c.conn != nil:
		c.OnEvent(event)
	case p != nil && p.home.Name != "":
		c.host.Observer.Event(homeEvent(event, p.home))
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

// homeEvent replaces the remote names in an event with the home ones.
func homeEvent(event *v1.Event, home *v1.Pod) provider.Event {
	names := []string{remotePodName(home.Name, home.UID), home.Name}
	if remote := event.InvolvedObject.Namespace; remote != "" {
		names = append(names, remote, home.Namespace)
	}
	for _, ref := range referencesOf(home) {
		names = append(names, mirrorName(*ref.name), *ref.name)
	}
	_, container, _ := strings.Cut(strings.TrimSuffix(event.InvolvedObject.FieldPath, "}"), "{")
	return provider.Event{
		Pod: home, Container: container, Warning: event.Type == v1.EventTypeWarning,
		Reason: event.Reason, Message: strings.NewReplacer(names...).Replace(event.Message),
	}
}
