package node

import (
	"testing"

	v1 "k8s.io/api/core/v1"
)

func TestPodNetworkIsReportedAndWithdrawn(t *testing.T) {
	said := func(node *v1.Node) string {
		if c := findCondition(node, v1.NodeNetworkUnavailable); c != nil {
			return string(c.Status) + " " + c.Reason + " " + c.Message
		}
		return "nothing"
	}
	d := sample()
	d.network = &PodNetwork{Message: "no range"}
	unroutable := d.compose(nil, at(0))
	same(t, "at the first write", "True NoRouteCreated no range", said(unroutable))
	d.network = &PodNetwork{Routable: true, Message: "fine"}
	routable := d.compose(unroutable, at(1))
	same(t, "once routable", "False RouteCreated fine", said(routable))

	same(t, "with the gate off", "nothing", said(sample().compose(unroutable, at(2))))
	withdrawn := sample().compose(routable, at(2))
	same(t, "with the gate off", "nothing", said(withdrawn))
	withdrawn.Status.Conditions = routable.Status.Conditions
	same(t, "a cloud's, written later", "False RouteCreated fine", said(sample().compose(withdrawn, at(3))))
	findCondition(routable, v1.NodeNetworkUnavailable).Reason = "FlannelIsUp"
	same(t, "an add-on's, written meanwhile", "False FlannelIsUp fine", said(sample().compose(routable, at(3))))
}
