package kube

import (
	"cmp"
	"context"
	"strings"

	authorizationv1 "k8s.io/api/authorization/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// Right is a set of verbs on one resource, as the agent would ask for them.
type Right struct {
	Verbs                        []string
	Group, Resource, Subresource string
	Namespace, Name              string
	// Selector is a field selector.
	Selector string
}

// Path is the resource as `kubectl create clusterrole` takes it.
func (r Right) Path() string {
	path := r.Resource
	if r.Group != "" {
		path += "." + r.Group
	}
	if r.Subresource != "" {
		path += "/" + r.Subresource
	}
	return path
}

func (r Right) String() string {
	text := strings.Join(r.Verbs, ", ") + " " + r.Path()
	if which := cmp.Or(r.Name, r.Selector); which != "" {
		text += " (" + which + ")"
	}
	if r.Namespace != "" {
		text += " in " + r.Namespace
	}
	return text
}

// Denied returns the right with only the verbs that the agent lacks.
func (c *Client) Denied(ctx context.Context, right Right) (Right, error) {
	denied := right
	denied.Verbs = nil
	for _, verb := range right.Verbs {
		review := &authorizationv1.SelfSubjectAccessReview{Spec: authorizationv1.SelfSubjectAccessReviewSpec{ResourceAttributes: right.attributes(verb)}}
		review, err := c.Heartbeat.AuthorizationV1().SelfSubjectAccessReviews().Create(ctx, review, metav1.CreateOptions{})
		if err != nil {
			return Right{}, err
		}
		if !review.Status.Allowed {
			denied.Verbs = append(denied.Verbs, verb)
		}
	}
	return denied, nil
}

func (r Right) attributes(verb string) *authorizationv1.ResourceAttributes {
	attributes := &authorizationv1.ResourceAttributes{
		Verb: verb, Group: r.Group, Resource: r.Resource, Subresource: r.Subresource, Namespace: r.Namespace, Name: r.Name,
	}
	if verb == "create" && r.Subresource == "" {
		attributes.Name = "" // such a request has no name in its path
	}
	if r.Selector != "" {
		attributes.FieldSelector = &authorizationv1.FieldSelectorAttributes{RawSelector: r.Selector}
	}
	return attributes
}
