//! Checks the real [`Agreement`] in every order of events, at small sizes.
//!
//! A message that has been sent stays on the network for good, and may arrive at any time, again or
//! never. That covers every loss, crash, split and reordering. To keep the states few, answers that
//! only count toward a quorum arrive together, and a delivery that changes nothing is no step.

use std::{collections::BTreeSet, sync::Arc};

use stateright::{Checker, Model, Property};

use super::*;

/// Ways to break the protocol, each of which the check must notice.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Flaw {
    NoHaveRound,
    HaveFromMajority,
    AlwaysAborting,
    HaveAfterStopping,
    GreatestCut,
    NoViewNumber,
    StateFromAnyone,
    NoQuorum,
    IgnoringAcceptedValue,
}

#[derive(Debug, Clone, Copy)]
struct Scenario {
    members: u64,
    witnesses: u64,
    /// They may be admitted at the last operation.
    newcomers: u64,
    ops: usize,
    /// How many ballots are led in all, and so the most changes of view.
    ballots: u8,
    /// Whether the last member may report that it leaves, or that it cannot reach the first.
    has_departure: bool,
    flaw: Option<Flaw>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct World {
    /// By id.
    processes: Vec<Arc<Process>>,
    sent: BTreeSet<Arc<Sent>>,
    decided: BTreeSet<Arc<View>>,
    ballots: u8,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
struct Process {
    /// `None` before it is admitted, and once it is out.
    agreement: Option<Agreement>,
    /// The last view that it entered.
    entered: u64,
    /// The result of each operation. It is the number of the view that ran it, which stands for who
    /// contributed. A wrong state that was copied shows as 0.
    results: Vec<u64>,
    /// How many operations it has returned. Those results are its state.
    returned: usize,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Sent {
    from: MemberId,
    to: Option<MemberId>,
    view: u64,
    message: Message,
}

#[derive(Debug, Clone, PartialEq)]
enum Step {
    /// It gets the whole result of its next operation. A newcomer copies the state of that process.
    Finish(Option<MemberId>),
    Stop,
    Leave,
    LoseFirst,
    Admit,
    Lead,
    Receive(Vec<Arc<Sent>>),
    Learn(Arc<View>),
}

const SAFE: &str = "all return the same results, and each view is decided once";

impl Model for Scenario {
    type State = World;
    type Action = (MemberId, Step);

    fn init_states(&self) -> Vec<World> {
        let founders = 0..self.members + self.witnesses;
        let view = View::found(0, &Vec::from_iter(founders.map(|id| self.applicant(id))));
        let process = |id| {
            let agreement = view.member(id).map(|_| self.agreement(id, &view));
            Arc::new(Process {
                entered: agreement.is_some().into(),
                agreement,
                ..Process::default()
            })
        };
        let processes = (0..self.members + self.witnesses + self.newcomers).map(process).collect();
        vec![World { processes, sent: BTreeSet::new(), decided: BTreeSet::new(), ballots: 0 }]
    }

    fn actions(&self, world: &World, actions: &mut Vec<Self::Action>) {
        for (id, process) in (0..).zip(&world.processes) {
            let mut steps = Vec::new();
            let news = world.decided.iter().filter(|view| view.number > process.entered);
            if let Some(agreement) = &process.agreement {
                steps.extend(news.cloned().map(Step::Learn));
                self.own_steps(world, process, agreement, &mut steps);
                self.deliveries(world, agreement, &mut steps);
            } else if process.entered == 0 {
                steps.extend(
                    news.filter(|view| view.member(id).is_some()).cloned().map(Step::Learn),
                );
            }
            actions.extend(steps.into_iter().map(|step| (id, step)));
        }
    }

    fn next_state(&self, before: &World, (id, step): Self::Action) -> Option<World> {
        let mut process = Process::clone(&before.processes[id as usize]);
        let mut out = Vec::new();
        match (&step, &mut process.agreement) {
            (Step::Learn(view), _) => self.learn(id, &mut process, view),
            (Step::Finish(holder), Some(agreement)) => {
                if let Some(holder) = holder {
                    let holder = &before.processes[*holder as usize];
                    process.results = holder.results[..holder.returned].to_vec();
                    process.results.resize(agreement.view.cut as usize, 0);
                }
                process.results.push(agreement.view.number);
                agreement.have(process.results.len() as u64, &mut out);
            }
            (Step::Stop, Some(agreement)) => agreement.stop(|_| {}, &mut out),
            (Step::Leave, Some(agreement)) => {
                agreement.stop(|report| report.is_leaving = true, &mut out)
            }
            (Step::LoseFirst, Some(agreement)) => {
                agreement.stop(|report| report.unreachable = [0].into(), &mut out)
            }
            (Step::Admit, Some(agreement)) => {
                let first = self.members + self.witnesses;
                let newcomers = (first..first + self.newcomers).map(|id| self.applicant(id));
                agreement.stop(|report| report.applicants = newcomers.collect(), &mut out);
            }
            (Step::Lead, Some(agreement)) => agreement.lead(&mut out),
            (Step::Receive(all), Some(agreement)) => {
                let (had_counted, had_decided) =
                    (counted(agreement), agreement.decided().is_some());
                for sent in all {
                    agreement.receive(sent.from, sent.view, sent.message.clone(), &mut out);
                }
                let is_decided = agreement.decided().is_some();
                if out.is_empty() && counted(agreement) == had_counted && is_decided == had_decided
                {
                    return None;
                }
            }
            (_, None) => unreachable!("only a member takes such a step"),
        }

        let mut world = before.clone();
        world.ballots += u8::from(step == Step::Lead);
        if let Some(agreement) = &process.agreement {
            let view = agreement.view.number;
            let sent = out.into_iter().map(|(to, message)| Sent { from: id, to, view, message });
            world.sent.extend(sent.map(Arc::new));
            world.decided.extend(agreement.decided().cloned().map(Arc::new));
            let counted = counted(agreement) as usize;
            let is_filled =
                |member: &Member| member.rank.is_some() && member.admitted_at as usize <= counted;
            if agreement.view.member(id).is_some_and(is_filled) {
                process.returned = process.returned.max(counted);
            }
        }
        world.processes[id as usize] = Arc::new(process);
        let processes = &world.processes;
        world.sent.retain(|sent| self.flaw.is_some() || may_matter(sent, processes));
        Some(world)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        let mut properties = vec![Property::always(SAFE, |_, world: &World| world.is_safe())];
        if self.flaw.is_none() {
            // So that the check cannot pass because nothing happens.
            let goes_on = |scenario: &Self, world: &World| {
                let last =
                    &world.processes[world.processes.len() - 1 - scenario.witnesses as usize];
                last.returned == scenario.ops && last.results[scenario.ops - 1] > 1
            };
            properties.push(Property::sometimes("an operation counts in a later view", goes_on));
        }
        properties
    }
}

impl Scenario {
    fn applicant(&self, id: MemberId) -> Applicant {
        let is_witness = (self.members..self.members + self.witnesses).contains(&id);
        Applicant { id, is_witness, wanted_rank: None }
    }

    fn agreement(&self, id: MemberId, view: &View) -> Agreement {
        Agreement { flaw: self.flaw, ..Agreement::new(id, view.clone()) }
    }

    fn own_steps(&self, world: &World, process: &Process, me: &Agreement, steps: &mut Vec<Step>) {
        let view = &me.view;
        let process_of = |member: &Member| &world.processes[member.id as usize];
        let all_have_entered =
            view.ranked().all(|member| process_of(member).entered >= view.number);
        let op = process.results.len().max(view.cut as usize) + 1;
        let may_run = !me.is_stopped() || self.flaw == Some(Flaw::HaveAfterStopping);
        let own = view.member(me.me).expect("it is a member");
        if own.rank.is_some() && op <= self.ops && all_have_entered && may_run {
            let holders = view.ranked().filter(|member| member.holds_state_at(op as u64));
            if own.holds_state_at(op as u64) {
                steps.push(Step::Finish(None));
            } else if self.flaw == Some(Flaw::StateFromAnyone) {
                steps.extend((0..world.processes.len() as u64).map(|id| Step::Finish(Some(id))));
            } else {
                steps.extend(holders.map(|holder| Step::Finish(Some(holder.id))));
            }
            let all_have_called = view.ranked().all(|member| process_of(member).returned == op - 1);
            if self.newcomers > 0 && op == self.ops && view.number == 1 && all_have_called {
                steps.push(Step::Admit);
            }
        }
        let mut agreements = world.processes.iter().flat_map(|process| &process.agreement);
        let is_changing = agreements.any(|other| {
            other.view.number == view.number && matches!(other.leading, Leading::Preparing(..))
        });
        if !me.is_stopped() && (is_changing || world.ballots < self.ballots) {
            steps.push(Step::Stop);
        }
        if self.has_departure && me.me == self.members - 1 && view.number == 1 {
            steps.extend([Step::Leave, Step::LoseFirst]);
        }
        if world.ballots < self.ballots {
            steps.push(Step::Lead);
        }
    }

    fn deliveries(&self, world: &World, me: &Agreement, steps: &mut Vec<Step>) {
        // A sound agreement ignores those of other views, so delivering them is no step.
        let is_of_use = |sent: &Sent| sent.view == me.view.number || self.flaw.is_some();
        let waiting = |is_wanted: &dyn Fn(&Message) -> bool| -> Vec<_> {
            let for_me = |sent: &Sent| sent.from != me.me && sent.to.is_none_or(|to| to == me.me);
            let all = world.sent.iter().filter(|sent| for_me(sent) && is_of_use(sent));
            all.filter(|sent| is_wanted(&sent.message)).cloned().collect()
        };
        // A lower ballot would only be answered with `Outbid`, which is like hearing of the higher.
        let ballots = waiting(&|message| match message {
            Message::Prepare(ballot) => *ballot > me.promised,
            Message::Propose(ballot, _) => {
                *ballot >= me.promised
                    && me.accepted.as_ref().is_none_or(|(last, _)| last != ballot)
            }
            _ => false,
        });
        steps.extend(ballots.into_iter().map(|sent| Step::Receive(vec![sent])));

        let next = Message::Have(counted(me) + 1);
        let mut together = vec![waiting(&|message| *message == next)];
        match &me.leading {
            Leading::Preparing(ours, _) => {
                let mut answers = waiting(&|message| matches!(message, Message::Report(_)));
                answers.extend(waiting(
                    &|message| matches!(message, Message::Promise(ballot, _) if ballot == ours),
                ));
                together.push(answers);
            }
            Leading::Proposing(ours, ..) => {
                together.push(waiting(&|message| *message == Message::Accepted(*ours)));
            }
            Leading::No | Leading::Decided(_) => {}
        }
        for all in together {
            let subset = |bits: u32| (0..all.len()).filter(move |index| bits >> index & 1 == 1);
            let subsets =
                (1..1 << all.len()).map(|bits| subset(bits).map(|index| all[index].clone()));
            steps.extend(subsets.map(|subset| Step::Receive(subset.collect())));
        }
    }

    fn learn(&self, id: MemberId, process: &mut Process, view: &View) {
        if process.agreement.as_ref().is_some_and(|agreement| agreement.judge(view) != News::Next) {
            process.agreement = None;
            return process.results.truncate(process.returned);
        }
        process.agreement = Some(self.agreement(id, view));
        process.entered = view.number;
        let is_filled = view.member(id).is_some_and(|member| member.admitted_at <= view.cut);
        process.results.truncate(if is_filled { view.cut as usize } else { 0 });
    }
}

impl World {
    fn is_safe(&self) -> bool {
        let numbers = BTreeSet::from_iter(self.decided.iter().map(|view| view.number));
        let states = self.processes.iter().map(|process| process.results.get(..process.returned));
        let Some(states) = states.collect::<Option<Vec<_>>>() else { return false };
        let longest = states.iter().max_by_key(|state| state.len()).expect("there are processes");
        numbers.len() == self.decided.len()
            && states.iter().all(|state| longest.starts_with(state) && !state.contains(&0))
    }
}

/// False if no process will ever act on `sent`. Forgetting those merges worlds that are alike.
fn may_matter(sent: &Sent, processes: &[Arc<Process>]) -> bool {
    let receivers = (0..).zip(processes);
    let mut receivers =
        receivers.filter(|(id, _)| *id != sent.from && sent.to.is_none_or(|to| to == *id));
    receivers.any(|(_, process)| {
        let Some(me) = &process.agreement else { return process.entered == 0 };
        if me.view.number != sent.view {
            return me.view.number < sent.view;
        }
        match (&sent.message, &me.leading) {
            (Message::Have(count), _) => *count > me.counted(),
            (Message::Report(_), _) => true,
            (Message::Prepare(ballot), _) => *ballot > me.promised,
            (Message::Propose(ballot, _), _) => {
                *ballot >= me.promised
                    && me.accepted.as_ref().is_none_or(|(last, _)| last != ballot)
            }
            (Message::Promise(ballot, _), Leading::Preparing(ours, _))
            | (Message::Accepted(ballot), Leading::Proposing(ours, ..)) => ballot == ours,
            (Message::Promise(..) | Message::Accepted(_) | Message::Outbid(_), _) => false,
        }
    })
}

fn counted(agreement: &Agreement) -> u64 {
    let mut counts: Vec<_> = agreement.have.values().copied().collect();
    counts.sort_unstable();
    match (agreement.flaw, agreement.have.get(&agreement.me)) {
        (Some(Flaw::NoHaveRound), Some(&own)) => own,
        (Some(Flaw::HaveFromMajority), Some(&own)) => own.min(counts[(counts.len() - 1) / 2]),
        _ => agreement.counted(),
    }
}

pub(super) fn with_flawed_cut(agreement: &Agreement, mut view: View) -> View {
    let counts = agreement.reports.values().map(|report| report.have);
    match agreement.flaw {
        Some(Flaw::AlwaysAborting) => view.cut = agreement.view.cut,
        Some(Flaw::GreatestCut) => view.cut = counts.max().unwrap_or(view.cut),
        _ => {}
    }
    view
}

const fn scenario(members: u64, ops: usize, ballots: u8) -> Scenario {
    Scenario { members, witnesses: 0, newcomers: 0, ops, ballots, has_departure: false, flaw: None }
}

fn check(scenario: Scenario) {
    let checker = scenario.checker().threads(2).spawn_dfs().join();
    println!("{scenario:?}: {} states", checker.unique_state_count());
    checker.assert_properties();
}

/// `AGREEMENT_SIZE=MEMBERS,OPERATIONS,BALLOTS` checks another size.
#[test]
fn three_members_agree_though_two_lead() {
    let size = std::env::var("AGREEMENT_SIZE").unwrap_or_else(|_| "3,1,2".to_owned());
    let size: Vec<u8> = size.split(',').map(|number| number.parse().unwrap()).collect();
    check(scenario(size[0].into(), size[1].into(), size[2]));
}

#[test]
fn more_members_operations_or_views_agree() {
    [scenario(4, 1, 1), scenario(3, 2, 1), scenario(2, 2, 3)].into_iter().for_each(check);
}

#[test]
fn two_members_and_a_witness_agree() {
    check(Scenario { witnesses: 1, ..scenario(2, 1, 2) });
}

#[test]
fn members_agree_though_one_leaves_or_reports_a_broken_link() {
    check(Scenario { has_departure: true, ..scenario(3, 1, 1) });
}

#[test]
fn newcomers_get_the_state_of_the_members() {
    check(Scenario { newcomers: 1, ..scenario(2, 2, 2) });
    check(Scenario { newcomers: 2, ..scenario(1, 2, 2) });
}

#[test]
fn each_of_nine_flaws_is_found() {
    let flaws = [
        (Flaw::NoHaveRound, scenario(3, 1, 1)),
        (Flaw::HaveFromMajority, scenario(3, 1, 1)),
        (Flaw::AlwaysAborting, scenario(3, 1, 1)),
        (Flaw::HaveAfterStopping, scenario(3, 1, 1)),
        (Flaw::GreatestCut, scenario(3, 1, 1)),
        (Flaw::NoViewNumber, scenario(2, 1, 2)),
        (Flaw::StateFromAnyone, Scenario { newcomers: 2, ..scenario(1, 2, 1) }),
        (Flaw::NoQuorum, scenario(3, 1, 2)),
        (Flaw::IgnoringAcceptedValue, scenario(3, 1, 2)),
    ];
    for (flaw, scenario) in flaws {
        let checker = Scenario { flaw: Some(flaw), ..scenario }.checker().spawn_bfs().join();
        assert!(checker.discovery(SAFE).is_some(), "{flaw:?} goes unnoticed");
    }
}
