//! Works out the next view from what the members of the last one report.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::view::{Applicant, GivenUp, Member, MemberId, View};

/// What a member says once it has stopped. It says it again if anything but `have` changes.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(in crate::group) struct Report {
    /// It holds the whole result of every operation up to this one.
    pub(in crate::group) have: u64,
    pub(in crate::group) is_leaving: bool,
    /// The members to which it has no link.
    pub(in crate::group) unreachable: BTreeSet<MemberId>,
    /// Those that it wants admitted, at the operation after `have`.
    pub(in crate::group) applicants: Vec<Applicant>,
    pub(in crate::group) given_up: Vec<GivenUp>,
}

pub(super) fn next_view(old: &View, reports: &BTreeMap<MemberId, Report>) -> View {
    let stays = |member: &Member| reports.get(&member.id).is_some_and(|report| !report.is_leaving);
    let mut members: Vec<_> = old.members.iter().copied().filter(stays).collect();
    while let Some(worst) = worst_connected(&members, reports) {
        members.remove(worst);
    }

    // An operation that has returned anywhere is had by all, so it is not after the cut. And every
    // member that stays can finish those up to the cut.
    let ranked = members.iter().filter(|member| member.rank.is_some());
    let cut = ranked.map(|member| reports[&member.id].have).min().unwrap_or(old.cut);

    let kept_reports: Vec<_> = members.iter().map(|member| &reports[&member.id]).collect();
    let mut given_up = old.given_up.clone();
    given_up.extend(kept_reports.iter().flat_map(|report| report.given_up.clone()));
    given_up.retain(|given_up| given_up.op > cut);
    given_up.sort_by_key(|given_up| given_up.op);
    given_up.dedup_by_key(|given_up| given_up.op);

    // A newcomer gets the state from the operation after the cut, if that runs.
    let next = cut.saturating_add(1);
    let next_runs = given_up.first().is_none_or(|first| first.op != next);
    members.retain(|member| member.admitted_at <= cut || next_runs);

    let mut view = View { group: old.group, number: old.number + 1, members, cut, given_up };
    if !view.members.iter().any(|member| member.holds_state_at(next)) {
        view.members.clear();
    } else if let Some(report) = kept_reports.iter().find(|report| !report.applicants.is_empty()) {
        // One member's applicants can all reach each other, which those of two may not.
        let mut applicants = report.applicants.clone();
        applicants.retain(|applicant| applicant.is_witness || (next_runs && report.have == cut));
        view.admit(&applicants, next);
    }
    view
}

/// Which of `members` to leave out, unless all can reach each other. Newcomers that lack the state
/// go first, then whoever lacks the most links, and then the newest.
fn worst_connected(members: &[Member], reports: &BTreeMap<MemberId, Report>) -> Option<usize> {
    let lacks = |from: &Member, to: &Member| reports[&from.id].unreachable.contains(&to.id);
    let candidates = members.iter().enumerate().filter_map(|(index, member)| {
        let broken = members.iter().filter(|other| lacks(member, other) || lacks(other, member));
        let broken = broken.count();
        let lacks_state = reports[&member.id].have < member.admitted_at;
        (broken > 0).then_some((lacks_state, broken, index))
    });
    candidates.max().map(|(_, _, index)| index)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn applicant(id: MemberId) -> Applicant {
        Applicant { id, is_witness: false, wanted_rank: None }
    }

    fn view_of(count: u64) -> View {
        View::found(0, &Vec::from_iter((0..count).map(applicant)))
    }

    fn has(have: u64) -> Report {
        Report { have, ..Report::default() }
    }

    fn ranks(view: &View) -> Vec<(MemberId, u32)> {
        view.ranked().map(|member| (member.id, member.rank.unwrap())).collect()
    }

    #[test]
    fn the_member_with_the_most_broken_links_is_left_out_and_of_two_the_newer() {
        let lacks =
            |ids: &[MemberId]| Report { unreachable: ids.iter().copied().collect(), ..has(0) };
        let one_link = [(0, lacks(&[1])), (1, has(0)), (2, has(0))];
        assert_eq!(ranks(&next_view(&view_of(3), &one_link.into())), [(0, 0), (2, 2)]);
        let two_links = [(0, has(0)), (1, lacks(&[0])), (2, lacks(&[0])), (3, has(0))];
        assert_eq!(ranks(&next_view(&view_of(4), &two_links.into())), [(1, 1), (2, 2), (3, 3)]);
    }

    #[test]
    fn a_newcomer_takes_a_free_rank_but_not_the_first_place() {
        let admits = Report { applicants: vec![applicant(9)], ..has(4) };
        let view = next_view(&view_of(3), &[(1, has(5)), (2, admits)].into());
        assert_eq!(ranks(&view), [(1, 1), (2, 2), (9, 0)]);
        assert_eq!((view.cut, view.members[2].admitted_at), (4, 5));
    }

    #[test]
    fn a_newcomer_does_not_stay_unless_it_can_get_the_state() {
        let admits = Report { applicants: vec![applicant(9)], ..has(4) };
        let view = next_view(&view_of(1), &[(0, admits)].into());
        let gives_up =
            Report { given_up: vec![GivenUp { op: 5, reason: String::new() }], ..has(4) };
        assert_eq!(ranks(&next_view(&view, &[(0, gives_up), (9, has(4))].into())), [(0, 0)]);
        assert_eq!(ranks(&next_view(&view, &[(9, has(4))].into())), []);
        assert_eq!(ranks(&next_view(&view, &[(9, has(5))].into())), [(9, 1)]);
    }
}
