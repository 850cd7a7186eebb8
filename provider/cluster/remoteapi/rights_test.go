package remoteapi

import (
	"context"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	authorizationv1 "k8s.io/api/authorization/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	authorizationclient "k8s.io/client-go/kubernetes/typed/authorization/v1"
)

// farAuthorizer answers after a second, and lets its caller do all but get and delete Secrets.
type farAuthorizer struct {
	authorizationclient.AuthorizationV1Interface
}

func (f farAuthorizer) SelfSubjectAccessReviews() authorizationclient.SelfSubjectAccessReviewInterface {
	return f
}

func (farAuthorizer) Create(ctx context.Context, review *authorizationv1.SelfSubjectAccessReview, _ metav1.CreateOptions) (*authorizationv1.SelfSubjectAccessReview, error) {
	time.Sleep(time.Second)
	asked := review.Spec.ResourceAttributes
	review.Status.Allowed = asked.Resource != "secrets" || !slices.Contains([]string{"get", "delete"}, asked.Verb)
	return review, ctx.Err()
}

func TestManyRightsTakeFewRoundTrips(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), 5*time.Second)
		defer cancel()
		remote := Client{authorization: farAuthorizer{}}
		missing, err := remote.MissingRights(ctx, Rights{Cluster: []rbacv1.PolicyRule{
			Rule("", "pods secrets configmaps services namespaces events", "get list watch create update patch delete"),
		}})
		if want := []string{"cannot get, delete secrets"}; err != nil || !slices.Equal(missing, want) {
			t.Errorf("got %q and %v, want %q", missing, err, want)
		}
	})
}
